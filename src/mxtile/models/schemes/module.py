"""What a scheme needs to know of a module, to find it in a `quantization_config`."""

from collections.abc import Sequence
from typing import NamedTuple


class Module(NamedTuple):
    names: Sequence[str]  # in the checkpoint first, then in the model
    is_expert: bool
    classes: Sequence[str]  # the name of its class, then of those that it inherits from
