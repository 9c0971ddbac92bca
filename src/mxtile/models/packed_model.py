"""The last steps in making a model with packed layers, whether it was loaded, quantized or unpickled."""

from typing import Any

from mxtile.models import pickling
from mxtile.models.sharding import ShardedExperts, keep_in_step


def adopt(model: Any) -> None:
    """Finish a model that has all its layers and methods. Calling this again does no harm."""
    pickling.register(model)


def resume(model: Any, fast_path: bool) -> None:
    """Give a model that has just been unpickled or copied the methods that were left out."""
    from mxtile.models import prediction  # noqa: F401  (importing it serves `generate(use_mtp=True)`)
    from mxtile.models.inference import take_over

    if fast_path and not pickling.is_on_fast_path(model):  # a shallow copy shares the modules that are on it
        take_over(model)
    if any(isinstance(module, ShardedExperts) for module in model.modules()):
        keep_in_step(model)
    adopt(model)
