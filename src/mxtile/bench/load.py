"""Loading a checkpoint of gpt-oss-20b's size, filled at random: the time, and the most memory that it takes."""

import json
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import mxtile
from mxtile.models import require_transformers

_SPACE = 15 * 10**9


def _random_tensors(skeleton: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in skeleton.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = tensor.shape
            words = torch.empty(experts, rows, columns // 32, 2, dtype=torch.int64).random_(-(2**63), None)
            yield f"{name}_blocks", words.view(torch.uint8)
            yield f"{name}_scales", torch.randint(118, 121, words.shape[:-1], dtype=torch.uint8)
        else:
            yield name, torch.empty(tensor.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03).add_("norm" in name)


def _write(folder: Path) -> int:
    from transformers import AutoModelForCausalLM, GptOssConfig

    from mxtile.models.writing.folders import write_shards

    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    return write_shards(folder, _random_tensors(skeleton), 4 * 10**9)


def _peak_bytes() -> int:
    """Linux's `ru_maxrss` starts from the parent's, so there the process's own record is read."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _load_and_generate(folder: str) -> dict[str, float]:
    start = time.perf_counter()
    model = mxtile.from_pretrained(folder)
    found = {"load (s)": time.perf_counter() - start, "peak memory while loading (GB)": _peak_bytes() / 1e9}
    prompt, settings = torch.arange(1000, 1064)[None], {"eos_token_id": None, "do_sample": False}
    first = model.generate(prompt, max_new_tokens=2, output_logits=True, return_dict_in_generate=True, **settings)
    if not first.logits[-1].isfinite().all():
        raise ValueError("the random model's logits are not finite")
    start = time.perf_counter()
    model.generate(prompt[:, :1], max_new_tokens=16, **settings)
    found["generating (tokens/s)"] = 16 / (time.perf_counter() - start)
    return found | {"peak memory while generating (GB)": _peak_bytes() / 1e9}


def measure(rounds: int) -> dict[str, dict[str, object]]:
    """Each round is a new process. The checkpoint goes in the temporary folder, and is removed afterwards."""
    require_transformers()
    with TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < _SPACE:
            raise OSError(f"this needs {_SPACE // 10**9} GB free in {Path(folder).parent}; TMPDIR chooses the place")
        size, runs = _write(Path(folder)) / 1e9, []
        for _ in range(rounds):
            done = subprocess.run([sys.executable, "-m", __name__, folder], capture_output=True, text=True)
            if done.returncode:
                raise OSError(f"loading failed with status {done.returncode}: {done.stderr.strip()[-300:]}")
            runs.append(json.loads(done.stdout))
    facts: dict[str, object] = {"checkpoint (GB)": size, "1.15 times that, plus 1 (GB)": 1.15 * size + 1}
    facts |= {name: (max if "peak" in name else median)([run[name] for run in runs]) for name in runs[0]}
    return {"a random gpt-oss-20b": facts}


if __name__ == "__main__":
    print(json.dumps(_load_and_generate(sys.argv[1])))
