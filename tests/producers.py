"""Quantized checkpoints as other libraries write them, each with a float twin from that library's own decoding."""

import re

import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import mxtile
from mxtile.tensor import PackedTensor

EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
LINEAR = re.compile(r".*layers\.\d+\..*(proj\w*|w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight")


def _blocks(weight, rows, columns):
    """[block row, block column, values]"""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


def scheme(preset, targets=("Linear",), **changes):
    found = preset_name_to_scheme(preset, list(targets)).model_dump()
    found = QuantizationScheme(**found | {"weights": found["weights"] | changes})
    found.format = infer_module_format(torch.nn.Linear, found).value
    return found


def calibrate(weight, how):
    """The weight with its scales and zero points."""
    args, (rows, columns) = how.weights, weight.shape
    block = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}.get(args.strategy)
    blocks, state = _blocks(weight, *block or (1, args.group_size)), {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = (t.flatten() if args.strategy == "tensor" else t for t in blocks.aminmax(dim=2))
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, args, state.get("weight_global_scale")
    )
    return state


def compress(weight, how):
    parts = BaseCompressor.get_value_from_registry(how.format).compress(calibrate(weight, how), how)
    if how.input_activations and how.input_activations.dynamic is not True:
        parts["input_global_scale" if how.weights.strategy == "tensor_group" else "input_scale"] = torch.ones(1)
    return parts, decompress(parts, how)


def decompress(parts, how):
    return BaseCompressor.get_value_from_registry(how.format).decompress(parts, how)["weight"].float()


def compressed_tensors(experts, dense=None):
    groups = {"group_0": experts} if dense is None else {"group_0": dense, "group_1": experts}
    storage = experts.format if dense is None else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=storage, quantization_status="compressed", ignore=["lm_head"]
    )
    return config.model_dump(mode="json"), lambda key, w: compress(
        w, experts if dense is None or EXPERT.match(key) else dense
    )


def _fp8_blocks(weight, block, scale_dtype, name):
    """As DeepSeek describes it. transformers' own decoder cannot take partial blocks."""
    scales = _blocks(weight, *block).abs().amax(2) / 448
    scales = scales if scale_dtype == "float" else scales.log2().ceil().exp2()
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    codes, powers = (weight / spread).to(torch.float8_e4m3fn), scales.to(torch.float8_e8m0fnu)
    stored = {"e8m0": powers, "uint8": powers.view(torch.uint8)}.get(scale_dtype, scales)
    return {"weight": codes, name: stored}, codes.float() * spread


def block_fp8(scale_dtype="float", block=(128, 128)):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    config |= {} if scale_dtype == "float" else {"scale_fmt": "ue8m0"}
    return config, lambda key, weight: _fp8_blocks(weight, block, scale_dtype, "weight_scale_inv")


def deepseek_v4():
    def quantize(key, weight):
        if not EXPERT.match(key):
            return _fp8_blocks(weight, (128, 128), "e8m0", "scale")
        mx = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2)
        return {"weight": mx.qdata.view(torch.int8), "scale": mx.scale.view(len(weight), -1)}, mx.dequantize(
            torch.float32
        )

    return block_fp8("e8m0")[0], quantize


def modelopt_nvfp4():
    """ModelOpt and torchao agree on the codes, and that the second scale multiplies."""

    def quantize(key, weight):
        second = per_tensor_amax_to_scale(weight.abs().max())
        nv = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=second)
        parts = {"weight": nv.qdata, "weight_scale": nv.scale.view(len(weight), -1), "weight_scale_2": second}
        return parts | {"input_scale": torch.tensor(0.01)}, nv.dequantize(torch.float32)

    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, quantize


def stacked(quantize, key, weights):
    """The parts and the values of a stack of experts, each quantized on its own."""
    parts, values = zip(*(quantize(key, expert) for expert in weights))
    return {name: torch.stack([each[name] for each in parts]) for name in parts[0]}, torch.stack(values)


def pair(folder, family, producer, shards=1, config_extras=None, which=LINEAR, **settings):
    """The folders of a quantized checkpoint and of its float twin."""
    config, floats = tiny.read(tiny.saved(family, folder / "source", **settings))
    quantization, quantize = producer
    packed = dict(floats)
    for key, weight in floats.items():
        if which.fullmatch(key) and weight.ndim == 2:
            del packed[key]
            parts, floats[key] = quantize(key, weight)
            packed |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    quantized = config | {"quantization_config": quantization} | (config_extras or {})
    return tiny.write(folder / "packed", quantized, packed, shards), tiny.write(folder / "twin", config, floats)


def gpt_oss_pair(folder, shards=1):
    config, floats = tiny.read(tiny.saved("gpt_oss", folder / "source"))
    packed = dict(floats)
    for key in [key for key in floats if key.endswith(("gate_up_proj", "down_proj"))]:
        mx = MXTensor.to_mx(packed.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2)
        blocks = packed[f"{key}_blocks"] = mx.qdata.unflatten(-1, (-1, 16))
        scales = packed[f"{key}_scales"] = mx.scale.view(torch.uint8).view(blocks.shape[:-1])
        floats[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    quantized = config | {"quantization_config": quantization}
    return tiny.write(folder / "packed", quantized, packed, shards), tiny.write(folder / "twin", config, floats)


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, mxtile.nn.Experts)]


def check(packed, twin, format, tolerance=1e-4, dense=True, saves=True):
    """Load a checkpoint, compare it with its float twin, and with itself after saving."""
    model = mxtile.from_pretrained(packed, input_format=None)
    reference = tiny.plain(twin)
    assert type(model) is type(reference)
    assert experts_of(model)
    for module in experts_of(model):
        assert all(isinstance(w, PackedTensor) and w.format.name == format for w in (module.gate_up, module.down))
    assert any(isinstance(module, mxtile.nn.Linear) for module in model.modules()) == dense
    ours = tiny.logits(model)
    assert tiny.distance(ours, tiny.logits(reference)) < tolerance
    if not saves:
        return model

    model.save_pretrained(packed.parent / "again")
    again = tiny.logits(mxtile.from_pretrained(packed.parent / "again", input_format=None))
    assert tiny.distance(again, ours) < 1e-5
    return model
