"""A real model, from the Hugging Face Hub."""

import subprocess
import sys
from importlib.metadata import distribution
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import mxtile

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Name a prime number.", "Translate 'cat' into French.", "What is 7 times 8?"]


def texts(tokenizer):
    """Prose, a licence that the model knows by heart, and little but the chat template's own tokens."""
    licence = next(file for file in distribution("transformers").files if file.name == "LICENSE").read_text()
    for text in (topics["types"], " ".join(licence.split())):
        yield [tokenizer(text, return_tensors="pt")["input_ids"][:, :768]]
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    yield [tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats]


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
            torch.nn.functional.kl_div(predictions(batches, format), exact, reduction="batchmean", log_target=True)
            for format in ("auto", mxtile.get_format("int8", (1, 32)))
        )
        print(f"auto: {auto:.4f}, int8 per 32: {per_32:.4f}")
        assert 0 < auto < 1.5 * per_32


def test_run_gives_a_sensible_answer():
    arguments = "run", GRANITE, "What is the capital of France?", "--quantize", "mxfp4", "--dense", "int8"
    done = subprocess.run([sys.executable, "-m", "mxtile", *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and len(done.stdout.split()) < 60
    assert done.stderr.splitlines()[-1].startswith("prompt: ")
