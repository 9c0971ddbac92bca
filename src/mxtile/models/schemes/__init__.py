"""Checkpoint schemes. Each reads a `quantization_config`, and says in which layouts a matrix may be stored."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from mxtile.models.schemes import compressed_tensors, modelopt, native
from mxtile.models.schemes.layouts import Layout
from mxtile.models.schemes.module import Module

Config = Mapping[str, Any]


class Reader(Protocol):
    def layouts(self, module: Module) -> tuple[Layout, ...]: ...


SCHEMES: dict[str, Callable[[Config], Reader]] = {
    "mxfp4": native.GptOss,
    "fp8": native.Fp8,
    "mxfp8": native.Fp8,
    compressed_tensors.METHOD: compressed_tensors.CompressedTensors,
    **dict.fromkeys(modelopt.METHODS, modelopt.ModelOpt),
}


class Scheme:
    def __init__(self, config: Config) -> None:
        self.config = config

    @staticmethod
    def checked(config: Any, source: str) -> "Scheme":
        method = config.get("quant_method") if isinstance(config, Mapping) else config
        if not isinstance(config, Mapping) or not isinstance(method, str) or method not in SCHEMES:
            raise ValueError(f"{source} has an unknown quantization scheme, {method!r}; known: {', '.join(SCHEMES)}")
        if method == compressed_tensors.METHOD and (reason := compressed_tensors.refusal(config)):
            raise ValueError(f"{source} {reason}")
        return Scheme(config)

    @property
    def method(self) -> str:
        return self.config["quant_method"]

    @cached_property
    def _reader(self) -> Reader:
        return SCHEMES[self.method](self.config)

    def layouts(self, names: Sequence[str], is_expert: bool, classes: Sequence[str] = ("Linear",)) -> list[Layout]:
        """Return the layouts that a module may have, the usual one first.

        `names` are the module's in the checkpoint and in the model, and `classes` are the names of its types. The
        names and types of the stored tensors tell the layouts apart.
        """
        try:
            return list(self._reader.layouts(Module(names, is_expert, classes)))
        except KeyError as error:
            raise ValueError(f"the {self.method} quantization_config lacks {error}") from error
        except (AttributeError, TypeError) as error:
            raise ValueError(f"the {self.method} quantization_config is malformed: {error}") from error
