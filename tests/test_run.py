"""`mxtile run`: templates, the context, standard input, and what is refused before the weights are read."""

import io
import json
import shutil
import sys
import warnings

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from mxtile import cli
from mxtile.cli import preflight
from mxtile.gpu.verdicts import Verdicts
from mxtile.models.context import context_length

TEMPLATE = "{% for m in messages %}w10 {{ m.content }} w11 {% endfor %}{% if add_generation_prompt %}w12{% endif %}"
PARTS_ONLY = TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
WRAPPED = [10, 50, 60, 11, 12]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.add_tokenizer(tiny.saved("qwen3_moe", tmp_path_factory.mktemp("model"), eos_token_id=None))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr("mxtile.from_pretrained", lambda *args, **kwargs: pytest.fail("the weights were loaded"))


def edit(file, **changes):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps({key: value for key, value in (content | changes).items() if value is not ...}))


def answer_of(folder, ids, length=4):
    """What transformers alone says."""
    generated = tiny.plain(folder).generate(torch.tensor([ids]), max_new_tokens=length, do_sample=False)
    return [f"w{token}" for token in generated[0, len(ids) :]]


def refusal(result):
    code, out, err = result
    assert (code, out) == (1, "") and err.count("\n") == 1, err
    return err


@pytest.mark.parametrize(
    ("file", "template"),
    [
        ("tokenizer_config.json", TEMPLATE),
        ("chat_template.json", TEMPLATE),
        ("chat_template.json", PARTS_ONLY),
        ("chat_template.json", [{"name": "tools", "template": "w1"}, {"name": "default", "template": TEMPLATE}]),
        ("processor_config.json", {"default": TEMPLATE, "tools": "w1"}),
        ("preprocessor_config.json", TEMPLATE),
    ],
    ids=["tokenizer", "processor's file", "content in parts", "a list", "by name", "preprocessor"],
)
def test_the_template_is_found_wherever_it_is_kept(file, template, folder, command):
    edit(folder / file, chat_template=template)
    code, out, err = command("run", folder, "w50 w60", "--max-tokens", 4)
    assert (code, out.split()) == (0, answer_of(folder, WRAPPED)) and "prompt: 5 tokens" in err


@pytest.mark.parametrize(
    ("file", "start", "expected"),
    [
        ("chat_template.json", "", [7, *WRAPPED]),
        ("chat_template.json", "{{ bos_token }} ", [7, *WRAPPED]),
        ("tokenizer_config.json", "", WRAPPED),
    ],
)
def test_the_start_token_comes_as_the_templates_owner_would_add_it(file, start, expected, folder, command):
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="w7")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("w7 $A", special_tokens=[("w7", 7)])
    tokenizer.save_pretrained(folder)
    edit(folder / file, chat_template=start + TEMPLATE)
    assert f"prompt: {len(expected)} tokens" in command("run", folder, "w50 w60", "--max-tokens", 1)[2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"chat_template": "{% for m in messages %}"}, "TemplateSyntaxError"),
        ({"chat_template": "{{ raise_exception('no\x1b[2J system message') }}"}, r"no\x1b[2J system message"),
        ({"chat_template": "{{ 1 // 0 }}"}, "ZeroDivisionError"),
        ({"chat_template": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"}, "RecursionError"),
        ({"chat_template": "w10 w11"}, "leaves out the prompt"),
        ({"chat_template": {"tools": TEMPLATE}}, "no default"),
        ({"chat_template": 5}, "must be text"),
        ({"template": TEMPLATE}, 'has no "chat_template"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_template_is_named(content, cause, folder, command, never_loads):
    edit(folder / "chat_template.json", **content)
    line = refusal(command("run", folder, "w50"))
    assert cause in line and "chat_template.json" in line


def test_no_chat_leaves_the_template_alone(folder, command):
    (folder / "chat_template.json").write_text("{")
    assert command("run", folder, "w50 w60", "--no-chat", "--max-tokens", 4)[1].split() == answer_of(folder, [50, 60])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("declared", "scaling", "expected"),
    [
        (40, None, 40),
        (40, YARN, 128),
        (128, YARN, 128),
        (160, YARN, 160),
        (40, {"type": "yarn", "factor": 2.5}, 100),
        (40, {"rope_type": "linear", "factor": 2.0}, 80),
        (40, {"rope_type": "dynamic", "factor": 3.0}, 120),
        (128, LONGROPE | {"original_max_position_embeddings": 32}, 128),
        (32, LONGROPE | {"original_max_position_embeddings": 32, "factor": 4.0}, 128),
        (128, LLAMA3 | {"original_max_position_embeddings": 8}, 128),
        (8, LLAMA3 | {"original_max_position_embeddings": 8}, 256),
    ],
)
def test_rope_scaling_extends_the_context(declared, scaling, expected):
    settings = {"max_position_embeddings": declared, "head_dim": 32}
    flat = AutoConfig.for_model("qwen3_moe", **settings, rope_scaling=scaling and dict(scaling))
    nested = AutoConfig.for_model("qwen3_vl_moe", text_config=settings | {"rope_scaling": scaling and dict(scaling)})
    assert context_length(flat) == context_length(nested) == expected


def test_the_context_of_layer_types_that_scale_differently():
    ropes = {"sliding_attention": {"rope_type": "default"}, "full_attention": dict(YARN)}
    assert context_length(AutoConfig.for_model("gemma3_text", max_position_embeddings=32, rope_parameters=ropes)) == 128


def test_an_answer_goes_on_to_yarns_context_and_says_that_it_stopped_there(folder, command):
    edit(folder / "config.json", max_position_embeddings=40, rope_parameters=..., rope_theta=1e6, rope_scaling=YARN)
    ids = torch.randint(1, 96, (122,)).tolist()
    code, out, err = command("run", folder, " ".join(f"w{token}" for token in ids))
    assert (code, out.split()) == (0, answer_of(folder, ids, 6))
    assert err.endswith("; stopped at the model's context of 128 tokens\n")
    assert "the prompt has 128 tokens, and the model's context holds 128" in refusal(
        command("run", folder, "w1 " * 128)
    )


def test_an_answer_that_ends_on_its_last_allowed_token_was_not_cut(folder, command):
    first = int(answer_of(folder, [50, 60])[0][1:])
    edit(folder / "generation_config.json", eos_token_id=[first, 0], num_beams=3, num_return_sequences=2)
    code, _, err = command("run", folder, "w50 w60", "--max-tokens", 1)
    assert code == 0 and "answer: 1 tokens" in err and "stopped" not in err


@pytest.mark.parametrize("temperature", [1e-19, 1e-300])
def test_a_temperature_near_zero_takes_the_likeliest_tokens(temperature, original, command):
    out = command("run", original, "w50 w60", "--max-tokens", 4, "--temperature", temperature)[1]
    assert out.split() == answer_of(original, [50, 60])


def test_a_fallback_on_the_gpu_is_the_one_warning_that_is_shown(original, command, monkeypatch):
    def noisy(*args, **kwargs):
        warnings.warn("something is deprecated", stacklevel=1)
        Verdicts(torch.device("cuda", 0), may_fall_back=True).fall_back("all operators", "no C compiler")
        return tiny.plain(original)

    monkeypatch.setattr("mxtile.from_pretrained", noisy)
    code, _, err = command("run", original, "w50", "--max-tokens", 1)
    warning, _ = err.splitlines()
    assert code == 0 and warning.startswith("mxtile: warning: Triton's kernels") and "no C compiler" in warning


def give(monkeypatch, data, errors="strict"):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", errors, newline="\n"))


def test_a_dash_reads_standard_input_as_editors_save_it(folder, command, monkeypatch):
    edit(folder / "chat_template.json", chat_template="{{ messages[0].content | replace('\\n', ' w9 ') }}")
    give(monkeypatch, "\ufeffw50\r\n".encode() + b" " * 10_000 + b"w60\r\n")
    code, out, _ = command("run", folder, "-", "--max-tokens", 4)
    assert (code, out.split()) == (0, answer_of(folder, [50, 9, 60]))


@pytest.mark.parametrize(
    ("data", "errors", "cause"),
    [
        (b"", "strict", "the prompt is empty"),
        (b"\n", "strict", "the prompt is empty"),
        ("w1".encode("utf-16"), "strict", "not UTF-8"),
        (b"w1 \xff", "surrogateescape", "not UTF-8 text, from character 4"),
    ],
)
def test_standard_input_that_is_no_prompt(data, errors, cause, original, command, monkeypatch, never_loads):
    give(monkeypatch, data, errors)
    assert cause in refusal(command("run", original, "-"))


def test_standard_input_that_never_ends(original, command, monkeypatch, never_loads):
    class Endless:
        def read(self, size):
            assert 0 < size < 10**5
            return ("w1 " * size)[:size]

    monkeypatch.setattr(sys, "stdin", Endless())
    assert "context holds 128" in refusal(command("run", original, "-"))


def test_a_token_outside_the_vocabulary_is_named(folder, command, tmp_path, never_loads):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(folder)
    (tmp_path / "text").write_text("w1 <extra> w2")
    for arguments in (("run", folder, "w1 <extra>"), ("compare", folder, tmp_path / "text", "--quantize", "int8")):
        assert "token 96 ('<extra>'), and the model's vocabulary has only 96" in refusal(command(*arguments))


UNKNOWN_SPECIAL_TOKEN = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "absent", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {},
}


@pytest.mark.parametrize(
    "damage",
    [{"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA"}}, {"post_processor": UNKNOWN_SPECIAL_TOKEN}],
    ids=["as it loads", "as it encodes"],
)
def test_a_tokenizer_that_panics_prints_no_backtrace(damage, folder, monkeypatch, capfd):
    edit(folder / "tokenizer.json", **damage)
    monkeypatch.setattr(sys, "argv", ["mxtile", "run", str(folder), "w1"])
    capfd.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert "tokenizer" in refusal((stop.value.code, *capfd.readouterr()))


def test_the_answer_cannot_drive_the_terminal(folder, command):
    expected = answer_of(folder, [50, 60])
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.decoder = decoders.Sequence([decoders.Replace("w", "\x1b[2J\x9b\t\n"), decoders.Fuse()])
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    out = command("run", folder, "w50 w60", "--max-tokens", 4)[1]
    assert out == "".join(expected).replace("w", "\\x1b[2J\\x9b\t\n") + "\n"


def test_logits_that_are_nan_are_no_answer(folder, command):
    config, tensors = tiny.read(folder)
    tensors["model.norm.weight"][3] = torch.nan
    tiny.write(folder, config, tensors)
    assert "logits are not finite" in refusal(command("run", folder, "w50"))


def test_options_that_a_quantized_checkpoint_leaves_idle_are_refused(original, command, tmp_path):
    packed = tmp_path / "packed"
    assert command("quantize", original, packed, "--format", "mxfp4", "--dense", "int8")[0] == 0
    (tmp_path / "text").write_text("w1 w2 w3")
    for start in (("run", packed, "w1"), ("compare", packed, tmp_path / "text"), ("info", packed)):
        assert "--dense int4 has no effect" in refusal(command(*start, "--dense", "int4"))
        assert "already quantized" in refusal(command(*start, "--quantize", "nvfp4"))
        if start[0] != "info":
            assert "--rule mse has no effect" in refusal(command(*start, "--quantize", "mxfp4", "--rule", "mse"))
    assert command("run", packed, "w1", "--quantize", "mxfp4", "--dense", "int8", "--max-tokens", 1)[0] == 0


def test_a_model_without_experts_cannot_place_them(command, tmp_path):
    tiny.add_tokenizer(tiny.saved("llama", tmp_path, intermediate_size=64))
    line = refusal(command("run", tmp_path, "w1", "--dense", "int8", "--experts-device", "cpu"))
    assert "--experts-device has no effect" in line


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1024000"}),
        ("4:cpu:/\n3:memory:/outside", {"memory/memory.limit_in_bytes": "1024000"}),
    ],
    ids=["a parent's limit", "version 1, in a container"],
)
def test_weights_that_cannot_fit_are_refused_before_they_are_read(
    groups, limits, original, command, tmp_path, monkeypatch
):
    files = limits | {"self/cgroup": groups, "meminfo": "MemTotal:  8000000 kB\nSwapTotal:  100 kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(preflight, "_PROC", tmp_path)
    monkeypatch.setattr(preflight, "_CGROUPS", tmp_path)
    line = refusal(command("run", original, "w1"))
    assert line.startswith("mxtile: out of memory: the weights of") and "can have 1.13 MB" in line
    assert command("run", original, "w1", "--quantize", "mxfp4", "--max-tokens", 1)[0] == 0
