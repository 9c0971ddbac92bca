"""Ways to act on a module that is imported later, or never, without importing it now."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _ActingLoader(Loader):
    """Loads a module with its own loader, and then runs the actions that were waiting for it."""

    def __init__(self, loader: Any, actions: list[Action]) -> None:
        self.loader = loader
        self.actions = actions

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = self.loader
        module.__loader__ = self.loader
        self.loader.exec_module(module)
        for action in self.actions:
            action(module)


class _EmptyLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """Leave the module empty, for its actions to fill."""


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = defaultdict(list)
        self.may_be_missing: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None and name in self.may_be_missing:
            spec = ModuleSpec(name, _EmptyLoader())
        if spec is not None:
            spec.loader = _ActingLoader(spec.loader, self.actions[name])
        return spec


_finder = _Finder()


def after_import(name: str, action: Action, *, create: bool = False) -> None:
    """Call `action` with the named module once it has been imported, which may be now.

    With `create`, importing a module that does not exist gives an empty one.
    """
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    _finder.actions[name].append(action)
    if create:
        _finder.may_be_missing.add(name)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap_method(module_name: str, class_name: str, method_name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method of another library by `wrapper(original, self, ...)`, once its module has been imported.

    A version of the library that lacks the method is left as it is, since importing it must not fail on our account.
    """

    def replace(module: ModuleType) -> None:
        owner = getattr(module, class_name, None)
        original = getattr(owner, method_name, None)
        if original is None:
            return

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, method_name, method)

    after_import(module_name, replace)
