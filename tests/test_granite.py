"""A real model, from the Hugging Face Hub."""

import os
import subprocess
import sys
from datetime import date
from importlib.metadata import distribution
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxtile

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Name a prime number.", "Translate 'cat' into French.", "What is 7 times 8?"]


def divergence(predicted, exact):
    return float(torch.nn.functional.kl_div(predicted, exact, reduction="batchmean", log_target=True))


def texts(tokenizer):
    """Prose, a licence that the model knows by heart, and little but the chat template's own tokens."""
    licence = next(file for file in distribution("transformers").files if file.name == "LICENSE").read_text()
    for text, length in ((topics["types"], 768), (" ".join(licence.split()), 2048)):
        yield tokenizer(text, return_tensors="pt")["input_ids"][:, :length].split(512, dim=1)
    # The template states today's date, so each chat is given one of its own.
    chats = []
    for month, question in enumerate(QUESTIONS * 2, 1):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], tokenize=False)
        chat = chat.replace(f"{date.today():%B %d, %Y}", f"{date(2025, month, 7):%B %d, %Y}")
        assert "07, 2025" in chat
        chats.append(tokenizer(chat, return_tensors="pt")["input_ids"])
    yield chats


@torch.no_grad()
def test_auto_inputs_cost_little_more_than_int8_in_blocks_of_32():
    """Both are measured against the same MXFP4 experts with float inputs."""
    model = mxtile.from_pretrained(GRANITE, "mxfp4", dtype=torch.float32)

    def predictions(batches, input_format):
        for module in model.modules():
            if isinstance(module, mxtile.nn.Experts):
                module.input_format = input_format
        return torch.cat([model(ids).logits[0].log_softmax(-1) for ids in batches])

    for batches in texts(AutoTokenizer.from_pretrained(GRANITE)):
        exact = predictions(batches, None)
        auto, per_32 = (
            divergence(predictions(batches, format), exact) for format in ("auto", mxtile.get_format("int8", (1, 32)))
        )
        print(f"auto: {auto:.4f}, int8 per 32: {per_32:.4f}")
        assert 0 < auto < 1.5 * per_32


@torch.no_grad()
def test_the_decoder_is_as_close_to_float32_as_transformers_is():
    """All have the same MXFP4 experts. MXTILE_TEST_TOKENS lengthens the text."""
    text = "".join(topics[name] for name in ("types", "specialnames"))
    length = int(os.environ.get("MXTILE_TEST_TOKENS", "600"))
    ids = AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt")["input_ids"][:, :length]
    ours = mxtile.from_pretrained(GRANITE, "mxfp4", None, dtype=torch.bfloat16)
    logits = {"decoder": ours(ids).logits[0]}
    plain = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    for name, module in ours.named_modules():
        if isinstance(module, mxtile.nn.Experts):
            module.input_format = "auto"
            plain.get_submodule(name).gate_up_proj.copy_(module.gate_up.dequantize())
            plain.get_submodule(name).down_proj.copy_(module.down.dequantize())
    logits["decoder, auto"] = ours(ids).logits[0]
    logits["transformers"] = plain(ids).logits[0]
    exact = plain.float()(ids).logits[0].log_softmax(-1)
    errors = {name: divergence(each.float().log_softmax(-1), exact) for name, each in logits.items()}
    print(errors)
    assert errors["decoder"] < errors["transformers"]
    assert errors["decoder, auto"] < 1.3 * errors["transformers"]  # they are about level, and routes flip at random


def test_run_gives_a_sensible_answer():
    arguments = "run", GRANITE, "What is the capital of France?", "--quantize", "mxfp4", "--dense", "int8"
    done = subprocess.run([sys.executable, "-m", "mxtile", *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and len(done.stdout.split()) < 60
    assert done.stderr.splitlines()[-1].startswith("prompt: ")
