"""llm-compressor's present and earlier layouts. compressed-tensors writes each tensor and decodes it for the twin."""

import copy
import re

import producers
import pytest
import tiny
import torch
from producers import check, compress, compressed_tensors, scheme

import mxtile

INT4 = scheme("W4A16", group_size=32)


def logits_of(folder, **options):
    return tiny.logits(mxtile.from_pretrained(folder, input_format=None, **options))


@pytest.mark.parametrize(
    ("how", "format"),
    [
        (scheme("W2A16", group_size=32), "int4"),
        (scheme("W3A16", group_size=32, symmetric=False), "int4"),
        (scheme("W6A16", group_size=32), "int8"),
        (scheme("W4AFP8", group_size=32), "int4"),
        (scheme("W4A16", group_size=None, strategy="channel"), "int4"),
        (scheme("MXFP6A16"), "mxfp6"),
    ],
    ids=["2 bits", "3 bits, asymmetric", "6 bits", "4 bits in bytes", "4 bits by channel", "mxfp6"],
)
def test_other_widths(how, format, tmp_path):
    check(*producers.pair(tmp_path, "olmoe", compressed_tensors(how)), format, saves=format != "mxfp6")


@pytest.mark.parametrize(
    ("how", "format"),
    [
        (scheme("W4A16_ASYM", group_size=32), "int4"),
        (scheme("FP8_DYNAMIC"), "fp8"),
        (scheme("MXFP4A16"), "mxfp4"),
        (scheme("NVFP4A16"), "nvfp4"),
    ],
    ids=["int4", "fp8", "mxfp4", "nvfp4"],
)
def test_saved_without_being_compressed(how, format, tmp_path):
    """The float weights lie beside their scales, and stand for what rounding them gives."""
    settings = compressed_tensors(how)[0] | {"format": "dense", "quantization_status": "frozen"}
    settings["config_groups"]["group_0"]["format"] = None

    def quantize(key, weight):
        return producers.calibrate(weight, how), compress(weight, how)[1]

    check(*producers.pair(tmp_path, "olmoe", (settings, quantize)), format, 2e-2 if format == "nvfp4" else 1e-4)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """int4 experts beside FP8 attention, and their logits."""
    experts = scheme("W4A16", [r"re:.*experts\.\d+\.(gate|up|down)_proj$"], group_size=32)
    producer = compressed_tensors(experts, scheme("FP8_DYNAMIC"))
    packed, twin = producers.pair(tmp_path_factory.mktemp("mixed"), "mixtral", producer)
    return *tiny.read(packed), tiny.logits(tiny.plain(twin))


def _groups(change):
    return lambda config, _: [change(group) for group in config["quantization_config"]["config_groups"].values()]


def _settings(**changes):
    return lambda config, _: config["quantization_config"].update(changes)


def _beside(ending, name, make):
    def add(_, tensors):
        for key in [key for key in tensors if key.endswith(ending)]:
            stem = key.rpartition(".")[0]
            tensors[f"{stem}.{name}"] = make(tensors[f"{stem}.weight_scale"])

    return add


def _early_name(config, _):
    config["compression_config"] = config.pop("quantization_config")


def _nested(config, _):
    inner = config.pop("quantization_config")
    config["compression_config"] = {"quantization_config": inner | {"quant_method": "sparseml"}}


def _no_shapes(_, tensors):
    for key in [key for key in tensors if key.endswith("weight_shape")]:
        del tensors[key]


NO_FORMAT = _groups(lambda group: group.pop("format"))
OFFLINE = {"config_groups": {"R1": {"type": "hadamard", "apply": [{"targets": [], "location": "weight_output"}]}}}
EARLIER = {
    "as it is": [],
    "compression_config": [_early_name, _no_shapes],
    "nested in compression_config": [_nested],
    "groups without a format": [NO_FORMAT],
    "one format for all groups": [NO_FORMAT, _settings(format="float-quantized", quantization_status="frozen")],
    "dense sparsity and fused rotations": [_settings(sparsity_config={"format": "dense"}, transform_config=OFFLINE)],
    "columns in order": [_beside("_packed", "weight_g_idx", lambda s: torch.arange(s.shape[1] * 32).int() // 32)],
    "columns without an order": [_beside("_packed", "weight_g_idx", lambda s: torch.full([s.shape[1] * 32], -1))],
    "zero points of zero": [
        _beside("_packed", "weight_zero_point", lambda s: torch.zeros_like(s, dtype=torch.int8)),
        _beside("q_proj.weight", "weight_zero_point", lambda s: torch.zeros_like(s, dtype=torch.float8_e4m3fn)),
        _beside("q_proj.weight", "input_zero_point", lambda s: torch.zeros(1)),
    ],
    "packed zero points of zero": [
        _beside("_packed", "weight_zero_point", lambda s: torch.full_like(s[::8], -0x77777778, dtype=torch.int32))
    ],
}


@pytest.mark.parametrize("name", EARLIER)
def test_earlier_layouts(name, mixed, tmp_path):
    config, tensors = copy.deepcopy(mixed[0]), dict(mixed[1])
    for change in EARLIER[name]:
        change(config, tensors)
    assert tiny.distance(logits_of(tiny.write(tmp_path, config, tensors)), mixed[2]) < 1e-4


def test_zero_points_that_contradict_a_symmetric_scheme(mixed, tmp_path):
    tensors = dict(mixed[1])
    _beside("_packed", "weight_zero_point", lambda s: torch.ones_like(s, dtype=torch.int8))(None, tensors)
    with pytest.raises(ValueError, match=r"experts.0.w1.weight: its zero points are not zero"):
        mxtile.from_pretrained(tiny.write(tmp_path, mixed[0], tensors))


def test_codes_that_were_cast_to_floats_are_not_taken_for_weights(mixed, tmp_path):
    key = "model.layers.0.self_attn.q_proj.weight"
    with pytest.raises(ValueError, match=f"{key}: .*codes.*bfloat16"):
        mxtile.from_pretrained(tiny.write(tmp_path, mixed[0], mixed[1] | {key: mixed[1][key].bfloat16()}))


def linearised(folder, family, how, spell):
    """Quantize each projection of each expert as a linear layer. `spell` gives their tensors, for one MoE layer."""
    model = tiny.model(family)
    stored = {}
    for path, experts in [(path, module) for path, module in model.named_modules() if path.endswith(".experts")]:
        halves = (slice(0, None, 2), slice(1, None, 2)) if family == "gpt_oss" else None
        inner = experts.down_proj.shape[1 if experts.is_transposed else 2]
        gate, up = halves or (slice(inner), slice(inner, None))
        linears = {}
        for name, source, rows in (("gate", "gate_up", gate), ("up", "gate_up", up), ("down", "down", slice(None))):
            stack = getattr(experts, f"{source}_proj").data
            stack = stack.mT if experts.is_transposed else stack
            parts, stack[:, rows] = producers.stacked(lambda _, w: compress(w.contiguous(), how), "", stack[:, rows])
            if experts.has_bias:
                parts["bias"] = getattr(experts, f"{source}_proj_bias").data[:, rows]
            linears[f"{name}_proj"] = parts
        stored |= {f"{path}.{key}": tensor for key, tensor in spell(linears).items()}
    model.save_pretrained(folder / "twin")
    config, floats = tiny.read(folder / "twin")
    stored |= {key: tensor for key, tensor in floats.items() if not re.search(r"\.experts\.|put_linear", key)}
    config["quantization_config"] = compressed_tensors(how)[0]
    return tiny.write(folder / "packed", config, stored), folder / "twin"


def apart(template):
    def spell(linears):
        return {
            template.format(expert=expert, projection=projection, part=part): stack[expert]
            for projection, parts in linears.items()
            for part, stack in parts.items()
            for expert in range(4)
        }

    return spell


def repacked(linears):
    """Each part of the experts is stacked again, with all the gate's rows before the up projection's."""
    gate, up, down = linears.values()
    tensors = {f"down_proj.{part}": stack for part, stack in down.items() if part != "bias"}
    tensors |= {f"gate_up_proj.{part}": torch.cat([gate[part], up[part]], 1) for part in gate if part != "bias"}
    if "bias" in gate:
        tensors["gate_up_proj_bias"] = torch.stack([gate["bias"], up["bias"]], 2).flatten(1)
        tensors["down_proj_bias"] = down["bias"]
    return tensors | {"novices": torch.empty(0)}


def fused_by_expert(linears):
    gate, up, down = linears.values()
    both = {part: torch.cat([gate[part], up[part]], 1) for part in gate}
    return apart("{expert}.{projection}.{part}")({"gate_up_proj": both, "down_proj": down})


USUAL = apart("{expert}.{projection}.{part}")
LINEARISED = {
    "gpt-oss": ("gpt_oss", INT4, USUAL, "int4"),
    "gpt-oss, a level deeper": ("gpt_oss", INT4, apart("experts.{expert}.{projection}.{part}"), "int4"),
    "gpt-oss, repacked": ("gpt_oss", INT4, repacked, "int4"),
    "granite": ("granitemoe", scheme("FP8_DYNAMIC"), USUAL, "fp8"),
    "granite, repacked inside a block": ("granitemoe", scheme("FP8_BLOCK"), repacked, "fp8_block"),
    "granite, repacked by tensor": ("granitemoe", scheme("FP8"), repacked, "fp8"),
    "qwen3-vl": ("qwen3_vl_moe", scheme("FP8_BLOCK"), USUAL, "fp8_block"),
    "qwen3-vl, by projection": ("qwen3_vl_moe", INT4, apart("{projection}.{expert}.{part}"), "int4"),
    "qwen3-vl, repacked": ("qwen3_vl_moe", scheme("NVFP4"), repacked, "nvfp4"),
    "qwen3.5": ("qwen3_5_moe", INT4, USUAL, "int4"),
    "qwen3.5, repacked": ("qwen3_5_moe", scheme("W4A16_ASYM", group_size=32), repacked, "int4"),
    "qwen3.5, gate and up as one": ("qwen3_5_moe", scheme("FP8_DYNAMIC"), fused_by_expert, "fp8"),
}


@pytest.mark.parametrize("name", LINEARISED)
def test_experts_that_were_made_linear_layers(name, tmp_path):
    family, how, spell, format = LINEARISED[name]
    check(*linearised(tmp_path, family, how, spell), format, 2e-2 if format == "nvfp4" else 1e-4, dense=False)


@pytest.mark.parametrize(
    ("target", "tied", "stored_as"),
    [
        ("re:.*embed_tokens$", False, ["model.embed_tokens"]),
        ("Embedding", False, ["model.embed_tokens"]),
        ("Embedding", True, ["model.embed_tokens"]),
        ("re:.*(embed_tokens|lm_head)$", True, ["model.embed_tokens", "lm_head"]),
        ("lm_head", True, ["lm_head"]),
    ],
)
def test_quantized_embedding(target, tied, stored_as, tmp_path):
    int8 = scheme("W8A16", [target], group_size=64, strategy="group")
    settings = compressed_tensors(int8, INT4)[0]
    packed, twin = producers.pair(
        tmp_path, "qwen3_moe", (settings, compressed_tensors(INT4)[1]), tie_word_embeddings=tied
    )
    (config, tensors), (float_config, floats) = tiny.read(packed), tiny.read(twin)
    parts, floats["model.embed_tokens.weight"] = compress(tensors.pop("model.embed_tokens.weight"), int8)
    tensors |= {f"{module}.{name}": part for module in stored_as for name, part in parts.items()}
    model = check(tiny.write(packed, config, tensors), tiny.write(twin, float_config, floats), "int4")
    if tied and "lm_head" not in stored_as:
        assert model.lm_head.weight is model.model.embed_tokens.weight
        # A head that is to be quantized takes the embedding's codes as they are.
        assert tiny.distance(logits_of(packed, dense="mxfp4"), tiny.logits(model)) < 1e-5
