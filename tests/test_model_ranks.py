"""Whole models with their experts spread over two processes."""

import subprocess
import sys

import producers
import tiny
import torch

import mxtile

RANK = """
import sys, torch, torch.distributed as dist, mxtile
from pathlib import Path
from mxtile.models.reading.files import Checkpoint

dist.init_process_group("gloo")
rank, read, found = dist.get_rank(), Checkpoint.read, {}
for folder in sys.argv[2:]:
    sizes = []
    Checkpoint.read = lambda *args: sizes.append((tensor := read(*args)).nbytes * (".experts." in args[1])) or tensor
    model = mxtile.from_pretrained(folder, "mxfp4", expert_parallel=True)
    prompt, length = [([5, 17, 3], 2), ([9, 1], 7)][rank]
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=length, eos_token_id=None)
    with torch.no_grad():
        logits = model(ids).logits if rank == 0 else None
    mxtile.models.serve(model)
    try:
        model.save_pretrained(Path(sys.argv[1], "saved"))
    except ValueError as error:
        found[folder] = sum(sizes), ids, logits, str(error)
torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
dist.destroy_process_group()
"""


def torchrun(*arguments):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
    done = subprocess.run(
        [sys.executable, *launcher, *map(str, arguments)], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ranks_read_their_share_and_finish_at_different_times(tmp_path):
    """Experts stored stacked and quantized, with biases; and three of them stored apart, as floats."""
    stacked, apart = producers.gpt_oss_pair(tmp_path)[0], tiny.saved("mixtral", tmp_path / "apart", num_local_experts=3)
    (tmp_path / "rank.py").write_text(RANK)
    torchrun(tmp_path / "rank.py", tmp_path, stacked, apart)
    for folder, shares in ((stacked, (2 / 4, 2 / 4)), (apart, (2 / 3, 1 / 3))):
        whole = mxtile.from_pretrained(folder, "mxfp4")
        stored = sum(tensor.nbytes for key, tensor in tiny.read(folder)[1].items() if ".experts." in key)
        for rank, (start, length) in enumerate([(3, 2), (2, 7)]):
            size, ids, logits, refusal = torch.load(tmp_path / f"{rank}.pt")[str(folder)]
            assert size == round(stored * shares[rank])
            assert torch.equal(ids, whole.generate(ids[:, :start], max_new_tokens=length, eos_token_id=None))
            with torch.no_grad():
                assert rank or torch.equal(logits, whole(ids).logits)
            assert "only some of the experts" in refusal


def test_run_under_torchrun_answers_once(tmp_path):
    folder = tiny.add_tokenizer(tiny.saved("granitemoe", tmp_path))
    ids = mxtile.from_pretrained(folder, "mxfp4").generate(torch.tensor([[5, 17, 3]]), max_new_tokens=6)[0, 3:]
    out = torchrun("-m", "mxtile", "run", folder, "w5 w17 w3", "--quantize", "mxfp4", "--max-tokens", 6)
    assert out.split() == [f"w{i}" for i in ids]
