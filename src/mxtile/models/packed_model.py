"""What a transformers model needs once it has packed layers, for its own methods to stay right."""

from typing import Any

from mxtile.models import pickling


def adopt(model: Any) -> None:
    """Finish a model that has been loaded, quantized or unpickled. Calling this again does no harm."""
    pickling.register(model)
