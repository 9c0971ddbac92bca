"""Loads checkpoints in transformers alone. Each line of input names a folder, and gets a line of JSON in answer."""

import json
import sys
from pathlib import Path

import tiny
import torch
import transformers


def load(folder, class_name):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    options = {}
    if settings["quant_method"] == "mxfp4":  # With Triton installed, it would fetch kernels from the Hub.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return getattr(transformers, class_name).from_pretrained(folder, **options)


def main():
    torch.set_num_threads(1)
    for line in sys.stdin:
        folder, class_name = json.loads(line)
        try:
            model = load(Path(folder), class_name)
        except Exception as error:
            answer = str(error)
        else:
            answer = tiny.logits(torch.nn.Module.float(model)).tolist()  # It expands gpt-oss to bfloat16.
        assert "mxtile" not in sys.modules
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
