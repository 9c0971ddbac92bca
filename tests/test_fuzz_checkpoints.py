"""A damaged checkpoint is refused with a message, or the damage made no difference."""

import copy
import os
import tempfile
from pathlib import Path

import producers
import pytest
import tiny
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import mxtile

CASES = int(os.environ.get("MXTILE_TEST_CASES", 150)) // 15
PRODUCERS = {
    "fp8": producers.block_fp8(),
    "int4": producers.compressed_tensors(producers.scheme("W4A16_ASYM", group_size=32)),
    "nvfp4": producers.modelopt_nvfp4(),
    "gpt-oss": None,
}
JUNK = [None, True, False, 0, -1, 3, 64, 2**70, 1.5, "", "x", [], [0, 0], [64], ["re:("], {}, {"a": None}]
SPOILERS = [
    lambda t: t[1:],
    lambda t: t[..., 1:],
    lambda t: t[:0],
    lambda t: t[None],
    lambda t: t.flatten(),
    lambda t: t.flatten()[0],
    lambda t: torch.cat([t, t], -1),
    lambda t: t.double(),
    lambda t: t.float() > 0,
]


@pytest.fixture(scope="module", params=PRODUCERS)
def intact(request, tmp_path_factory):
    folder, producer = tmp_path_factory.mktemp("intact"), PRODUCERS[request.param]
    packed, _ = producers.pair(folder, "qwen3_moe", producer) if producer else producers.gpt_oss_pair(folder)
    return *tiny.read(packed), tiny.logits(mxtile.from_pretrained(packed, input_format=None))


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(value)


@settings(max_examples=CASES)
@given(data=st.data())
def test_damage_is_refused_or_harmless(intact, data):
    def pick(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    config, tensors, want = copy.deepcopy(intact[0]), dict(intact[1]), intact[2]
    damage, name = pick(["setting", "tensor", "no setting", "no tensor", "cut", "header"]), pick(sorted(tensors))
    node, key = pick(list(places(config["quantization_config"])))
    note((damage, name, key))
    if damage == "setting":
        node[key] = pick(JUNK)
    elif damage == "no setting":
        del node[key]
    elif damage == "tensor":
        tensors[name] = pick(SPOILERS)(torch.atleast_1d(tensors[name]))
    elif damage == "no tensor":
        del tensors[name]
    with tempfile.TemporaryDirectory() as folder:
        shard = pick(sorted(tiny.write(Path(folder), config, tensors, shards=2).glob("*.safetensors")))
        content = bytearray(shard.read_bytes())
        if damage == "cut":
            shard.write_bytes(content[: pick(range(len(content)))])
        elif damage == "header":
            content[pick(range(8 + int.from_bytes(content[:8], "little")))] = pick(b'019"[}x \0\xff')
            shard.write_bytes(content)
        try:
            model = mxtile.from_pretrained(folder, input_format=None)
        except (ValueError, OSError) as error:
            assert len(str(error)) > 20
        else:
            assert tiny.distance(tiny.logits(model), want) < 1e-3
