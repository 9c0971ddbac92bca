"""What `save_pretrained` writes of a model that has packed layers."""

from typing import Any

import torch

from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.tensor_names import on_disk
from mxtile.models.writing.folders import owned
from mxtile.models.writing.tensors import Output, Saver
from mxtile.parallel import ExpertParallel
from mxtile.tensor import QuantizedTensor


def model_tensors(
    model: Any, conversions: list[Any] | None, method: str | None
) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    """The tensors by their names on disk, and the `quantization_config`."""
    packed = {name: each for name, each in model.named_modules() if isinstance(each, ModelExperts | ModelLinear)}
    if any(isinstance(module, ExpertParallel) for module in model.modules()):
        raise ValueError("this rank holds only some of the experts; load the model in one process to save it")
    outputs = []
    for name, module in packed.items():
        if name != module.layer.name:
            raise ValueError(f"{module.layer.name} has an adapter on it; save the adapter, and the model without it")
        weights = {key: t for key, t in module.tensors().items() if isinstance(t, QuantizedTensor)}
        asymmetric = frozenset(key for key, q in weights.items() if q.encoding.zero_points)
        outputs.append(Output(module.layer, module.formats, asymmetric))
    floats = {
        key: tensor.detach()
        for path, module in model.named_modules()
        if path not in packed
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
        if (key := f"{path}.{name}".lstrip(".")) not in model.all_tied_weights_keys
        if key not in (model._keys_to_ignore_on_save or ())
    }
    tensors = on_disk(model, conversions, floats)
    saver = Saver(model, conversions, outputs, [key for key, t in tensors.items() if t.ndim > 1], method)
    for output in outputs:
        tensors.update(saver.tensors(output, packed[output.layer.name].tensors(), model.dtype))
    return {key: owned(tensor) for key, tensor in tensors.items()}, saver.settings
