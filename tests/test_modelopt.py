"""Checkpoints as NVIDIA's Model Optimizer 0.49 exports them. Names, types and shapes are those of its own exports."""

import json

import producers
import pytest
import tiny
import torch
from producers import check
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import mxtile

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scaled(weight, scales, dtype):
    codes = (weight / scales if dtype == E4M3 else (weight / scales).round()).to(dtype)
    return codes, codes.float() * scales


def by_tensor(weight):
    scale = weight.abs().max() / 448
    codes, values = scaled(weight, scale, E4M3)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.01)}, values


def by_channel(dtype, largest):
    def quantize(weight):
        scales = weight.abs().amax(1) / largest
        codes, values = scaled(weight, scales[:, None], dtype)
        return {"weight": codes, "weight_scale": scales}, values

    return quantize


def fp8_blocks(weight):
    parts, values = producers.block_fp8(block=(32, 32))[1]("", weight)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"][:, None, :, None]}, values


def int4(weight):
    scales = weight.unflatten(1, (-1, 32)).abs().amax(2) / 7
    codes, values = scaled(weight, scales.repeat_interleave(32, 1), torch.int8)
    nibbles = codes.view(torch.uint8) & 15
    return {"weight": nibbles[0::2] | nibbles[1::2] << 4, "weight_scale": scales}, values


def int4_for_fp8_kernels(weight):
    parts, values = int4(weight)
    return parts | {"weight_scale_2": weight.abs().max() / 448, "input_scale": torch.tensor(0.01)}, values


def nvfp4(weight, group=16):
    second = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, group)).abs().amax(2) / 6 / second).to(E4M3)
    steps = scales.float().repeat_interleave(group, 1) * second
    codes = ((weight / steps)[..., None] - E2M1).abs().argmin(2)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": second}, E2M1[codes] * steps


def mx(dtype):
    def quantize(weight):
        q = MXTensor.to_mx(weight.contiguous(), dtype)
        scales = q.scale.view(torch.uint8).view(len(weight), -1)
        return {"weight": q.qdata, "weight_scale": scales}, q.dequantize(torch.float32)

    return quantize


def smoothed(quantize, rank=0):
    """The layer multiplies its inputs by factors, and SVDQuant adds a product of two thin matrices."""

    def quantize_dense(weight):
        factors = torch.rand(weight.shape[1]) + 0.5
        tall, wide = 0.1 * torch.randn(len(weight), rank), 0.1 * torch.randn(rank, weight.shape[1])
        parts, values = quantize(weight / factors - tall @ wide)
        low_rank = {"svdquant_lora_a": wide, "svdquant_lora_b": tall} if rank else {}
        return parts | low_rank | {"pre_quant_scale": factors}, (values + tall @ wide) * factors

    return quantize_dense


MXFP4, MXFP8 = mx(torch.float4_e2m1fn_x2), mx(E4M3)
INT8 = by_channel(torch.int8, 127)
# The group size, the format, the quantizer, and another for dense layers whose inputs are scaled.
ALGORITHMS = {
    "FP8": (None, "fp8", by_tensor, None),
    "FP8_PER_CHANNEL_PER_TOKEN": (None, "fp8", by_channel(E4M3, 448), None),
    "fp8_pb_wo": (32, "fp8_block", fp8_blocks, None),
    "W8A16": (None, "int8", INT8, None),
    "W8A8_SQ_PER_CHANNEL": (None, "int8", INT8, smoothed(INT8)),
    "W4A16_AWQ": (32, "int4", int4, smoothed(int4)),
    "W4A8_AWQ": (32, "int4", int4_for_fp8_kernels, None),
    "W4A16_NVFP4": (16, "nvfp4", nvfp4, None),
    "W4A8_NVFP4_FP8": (32, "nvfp4", lambda weight: nvfp4(weight, 32), None),
    "NVFP4_AWQ": (16, "nvfp4", nvfp4, smoothed(nvfp4)),
    "NVFP4_SVD": (16, "nvfp4", nvfp4, smoothed(nvfp4, rank=4)),
    "W4A8_MXFP4_FP8": (32, "mxfp4", MXFP4, None),
    "MXFP8": (32, "mxfp8", MXFP8, None),
}


def export(folder, settings, experts, dense, family="qwen3_moe", **options):
    def quantize(key, weight):
        return (experts if producers.EXPERT.match(key) else dense)(weight)

    return producers.pair(folder, family, (settings, quantize), **options)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithm(algorithm, tmp_path):
    group_size, format, quantize, dense = ALGORITHMS[algorithm]
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": group_size}
    folders = export(tmp_path, settings, quantize, dense or quantize)
    check(*folders, format, dense=dense is None, saves=algorithm != "W4A8_NVFP4_FP8")


@pytest.mark.parametrize(
    ("algorithm", "format"),
    [("FP8", "fp8"), ("FP8_PER_CHANNEL_PER_TOKEN", "fp8"), ("NVFP4", "nvfp4"), ("MXFP4", "fp32"), ("MXFP8", "fp32")],
)
def test_gpt_oss_stays_stacked_and_transposed(algorithm, format, tmp_path):
    """NVFP4's blocks run along K. MX blocks run along N, so those experts can only be expanded."""
    config, floats = tiny.read(tiny.saved("gpt_oss", tmp_path / "source"))
    stored = dict(floats)
    for key in [key for key in floats if key.endswith(("gate_up_proj", "down_proj"))]:
        weights = floats[key]
        if algorithm == "FP8":
            parts, floats[key] = by_tensor(weights)
        elif algorithm == "NVFP4":
            parts, values = nvfp4(weights.mT.flatten(0, 1))
            parts |= {name: parts[name].unflatten(0, (4, -1)).mT for name in ("weight", "weight_scale")}
            floats[key] = values.unflatten(0, (4, -1)).mT
        else:
            quantize = {"MXFP4": MXFP4, "MXFP8": MXFP8}.get(algorithm, by_tensor)
            parts, floats[key] = producers.stacked(lambda _, weight, f=quantize: f(weight), key, weights)
        stored |= {key: parts.pop("weight")} | {f"{key}_{name}": part for name, part in parts.items()}
    settings = {"quant_method": "modelopt", "quant_algo": algorithm}
    packed = tiny.write(tmp_path / "packed", config | {"quantization_config": settings}, stored)
    check(packed, tiny.write(tmp_path / "twin", config, floats), format, dense=False)


def test_experts_that_were_kept_fused(tmp_path):
    config, floats = tiny.read(tiny.saved("qwen3_vl_moe", tmp_path / "source"))
    stored = dict(floats)
    for key in [key for key in floats if ".experts." in key]:
        parts, floats[key] = producers.stacked(lambda _, weight: nvfp4(weight), key, floats[key])
        stored |= {key: parts.pop("weight"), f"{key}_input_scale": torch.tensor(0.01)}
        stored |= {f"{key}_{name}": part for name, part in parts.items()}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    packed = tiny.write(tmp_path / "packed", config | {"quantization_config": settings}, stored)
    check(packed, tiny.write(tmp_path / "twin", config, floats), "nvfp4", dense=False)


def listed(experts="model.layers.{}.mlp.experts", dense=None):
    layers = {experts.format(i): {"quant_algo": "NVFP4", "group_size": 16} for i in range(2)}
    attention = [f"model.layers.{i}.self_attn.{p}_proj" for i in range(2) for p in "qkvo"]
    layers |= {name: {"quant_algo": dense} for name in attention if dense}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


BLOCKS = producers.block_fp8()[0]
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
# The dense layers' quantizer, what config.json says, and what hf_quant_config.json says.
SPELLINGS = {
    "nvfp4": (
        nvfp4,
        [
            ({"quant_method": "modelopt_fp4"} | NVFP4, None),
            ({"quant_method": "modelopt_fp4"}, None),
            ({"quant_library": "modelopt"} | NVFP4, None),
            ({"producer": {"name": "modelopt"}, "quantization": NVFP4}, None),
            ({"quant_method": "modelopt", "quant_algo": None}, NVFP4),
            (None, NVFP4),
            (BLOCKS, NVFP4),
        ],
    ),
    "beside fp8": (
        by_tensor,
        [
            ({"quant_method": "modelopt_mixed"} | listed(dense="FP8"), None),
            ({"quant_method": "modelopt_mixed"}, listed("model.layers.*.mlp.experts", "FP8")),
            ({"quant_method": "modelopt_fp8"} | listed("model.layers.{}.mlp.experts.*_proj", "FP8"), None),
        ],
    ),
    "beside the original's blocks": (
        lambda weight: producers.block_fp8()[1]("", weight),
        [
            (BLOCKS | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION", "group_size": 16}, None),
            (BLOCKS | {"moe_quant_algo": "NVFP4"} | listed(), listed()),
            (BLOCKS, listed()),
            (None, listed(dense="FP8_BLOCK_SCALES")),
            ({"quant_method": "modelopt"} | listed(), None),
        ],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_the_settings(name, tmp_path):
    dense, spellings = SPELLINGS[name]
    packed, twin = export(tmp_path, None, nvfp4, dense)
    config, tensors = tiny.read(packed)
    expected = tiny.logits(tiny.plain(twin))
    for index, (settings, own_file) in enumerate(spellings):
        folder = tiny.write(tmp_path / str(index), config | {"quantization_config": settings}, tensors)
        if own_file:
            content = {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": own_file}
            (folder / "hf_quant_config.json").write_text(json.dumps(content))
        model = mxtile.from_pretrained(folder, input_format=None)
        assert producers.experts_of(model)[0].down.format == "nvfp4"
        assert tiny.distance(tiny.logits(model), expected) < 1e-4, settings


def test_scales_of_the_kv_cache_are_passed_over(tmp_path):
    """Here they stand beside float attention layers."""
    packed, twin = export(tmp_path, {"quant_method": "modelopt"} | NVFP4, nvfp4, lambda w: ({"weight": w}, w))
    config, tensors = tiny.read(packed)
    for name in ("k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias", "v_proj.v_bias", "q_scale", "prob_output_scale"):
        tensors[f"model.layers.1.self_attn.{name}"] = torch.tensor(0.5)
    check(tiny.write(packed, config, tensors), twin, "nvfp4", dense=False)


def test_ggml_blocks_are_refused(tmp_path):
    packed, _ = export(tmp_path, {"quant_method": "modelopt", "quant_algo": "IQ2_XS"}, nvfp4, nvfp4)
    with pytest.raises(ValueError, match="cannot read ModelOpt's quant_algo 'IQ2_XS'"):
        mxtile.from_pretrained(packed)
