"""A real model, from the Hugging Face Hub."""

import subprocess
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import mxtile

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def test_auto_inputs_cost_under_two_thousandths_of_a_nat():
    """On 768 tokens of Python's documentation, against the same MXFP4 experts with float inputs."""
    ids = AutoTokenizer.from_pretrained(GRANITE)(topics["types"], return_tensors="pt")["input_ids"][:, :768]
    model = mxtile.from_pretrained(GRANITE, "mxfp4", "auto", dtype=torch.float32)
    auto = model(ids).logits[0].log_softmax(-1)
    for module in model.modules():
        if isinstance(module, mxtile.nn.Experts):
            module.input_format = None
    exact = model(ids).logits[0].log_softmax(-1)
    assert 0 < torch.nn.functional.kl_div(auto, exact, reduction="batchmean", log_target=True) < 0.002


def test_run_gives_a_sensible_answer():
    arguments = "run", GRANITE, "What is the capital of France?", "--quantize", "mxfp4", "--dense", "int8"
    done = subprocess.run([sys.executable, "-m", "mxtile", *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and len(done.stdout.split()) < 60
    assert done.stderr.splitlines()[-1].startswith("prompt: ")
