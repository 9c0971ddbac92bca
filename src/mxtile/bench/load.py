"""Loading checkpoints that are filled at random: the time, and the most memory that it takes."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import mxtile
from mxtile.bench.race import Case, in_new_process, timer
from mxtile.bench.workload import Sizes
from mxtile.formats.strips import round_up
from mxtile.models import require_transformers

_SPACE = 15 * 10**9


def _random_tensors(skeleton: Any, is_mxfp4: bool) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in skeleton.state_dict().items():
        if is_mxfp4 and name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = tensor.shape
            words = torch.empty(experts, rows, columns // 32, 2, dtype=torch.int64).random_(-(2**63), None)
            yield f"{name}_blocks", words.view(torch.uint8)
            yield f"{name}_scales", torch.randint(118, 121, words.shape[:-1], dtype=torch.uint8)
        else:
            yield name, torch.empty(tensor.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03).add_("norm" in name)


def write_random(folder: Path, config: Any, is_mxfp4: bool = False) -> int:
    """A checkpoint in bfloat16, or with experts as gpt-oss stores them. Returns the bytes of its weights."""
    from transformers import AutoModelForCausalLM

    from mxtile.models.writing.folders import write_shards

    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    if is_mxfp4:
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    return write_shards(folder, _random_tensors(skeleton, is_mxfp4), 4 * 10**9)


def _loading(name: str, folder: Path, quantize: str | None, packed: int) -> Case:
    """Its roofline is the time to read as many bytes as it reads and writes. The peer only copies the file's."""
    from safetensors.torch import load_file

    files = list(folder.glob("*.safetensors"))
    contenders = {
        "mxtile": timer(lambda _: mxtile.from_pretrained(folder, quantize)),
        "safetensors": timer(lambda _: [t.clone() for file in files for t in load_file(file).values()]),
    }
    return Case(f"load transformers, {name}", contenders, bytes=packed + sum(file.stat().st_size for file in files))


def cases(format: str, sizes: Sizes) -> Iterator[Case]:
    """One layer from the page cache: quantized as it is read, and from a checkpoint that holds the format."""
    from mxtile.bench.in_transformers import no_progress_bars, one_layer
    from mxtile.models.writing.groups import WRITTEN

    sizes = sizes._replace(hidden=round_up(sizes.hidden, 128), inter=round_up(sizes.inter, 128))  # whole blocks
    name = f"{','.join(map(str, sizes))} {format}"
    with TemporaryDirectory() as scratch, no_progress_bars():
        floats, stored = Path(scratch, "floats"), Path(scratch, "stored")
        write_random(floats, one_layer(sizes))
        model = mxtile.from_pretrained(floats, format)
        experts = model.model.layers[0].mlp.experts
        packed = experts.gate_up.nbytes + experts.down.nbytes
        yield _loading(f"{name} from bf16", floats, format, packed)
        if format in WRITTEN:
            model.save_pretrained(stored)
            yield _loading(f"{name} as stored", stored, None, packed)


def _peak_bytes() -> int:
    """Linux's `ru_maxrss` starts from the parent's, so there the process's own record is read."""
    if sys.platform != "linux":
        import resource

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
    """At gpt-oss-20b's size, in the temporary folder. Each round is a new process."""
    require_transformers()
    from transformers import GptOssConfig

    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
    with TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < _SPACE:
            raise OSError(f"this needs {_SPACE // 10**9} GB free in {Path(folder).parent}; TMPDIR chooses the place")
        size = write_random(Path(folder), config, is_mxfp4=True) / 1e9
        runs = [in_new_process(__name__, folder) for _ in range(rounds)]
    facts: dict[str, object] = {"checkpoint (GB)": size}
    facts |= {name: (max if "peak" in name else median)([run[name] for run in runs]) for name in runs[0]}
    return {"a random gpt-oss-20b": facts}


if __name__ == "__main__":
    print(json.dumps(_load_and_generate(sys.argv[1])))
