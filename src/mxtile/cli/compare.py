import gc
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import mxtile
from mxtile.cli import options
from mxtile.cli.console import out
from mxtile.formats import get_format
from mxtile.formats.elements import E8M0
from mxtile.models.recipe import Recipe


def _candidates(model: str, formats: list[str], dense: str | None, rules: list[str]) -> dict[str, dict[str, Any]]:
    """Arguments for `from_pretrained`, by their label. Rules multiply only the formats that have any."""
    candidates = {}
    for format in map(options.unless_none, formats or ["none"] * bool(dense)):
        has_rules = any(name and get_format(name).scale == E8M0 for name in (format, dense))
        for rule in rules if has_rules else ["floor"]:
            Recipe.checked(format, dense, rule)
            label = ", ".join(filter(None, [format, rule if has_rules else None, dense and f"dense {dense}"])) or "none"
            candidates[label] = {"name_or_path": model, "quantize": format, "dense": dense, "rule": rule}
    return candidates


def compare(
    model: options.Model,
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="UTF-8 text.", show_default=False)],
    checkpoint: Annotated[list[str] | None, typer.Option(help="A quantized checkpoint of the model.")] = None,
    quantize: Annotated[list[str] | None, typer.Option(help="A format to try for the experts.")] = None,
    dense: options.Dense = None,
    rule: Annotated[list[str] | None, typer.Option(help="A rule to try for MX scales: floor, ceil or mse.")] = None,
    input_format: options.Inputs = "auto",
    dtype: options.Dtype = "auto",
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    tokens: Annotated[int, typer.Option(min=2, help="The most to read from the text.")] = 2048,
    trust_remote_code: options.Trust = False,
) -> None:
    """Measure perplexity, and KL divergence from the original. Options that take a list can be repeated."""
    inputs = Recipe.checked(None, input_format=options.unless_none(input_format)).input_format
    placement = options.placement(device, experts_device)
    candidates: dict[str, dict[str, Any]] = {name: {"name_or_path": name} for name in checkpoint or ()}
    candidates |= _candidates(model, quantize or [], options.unless_none(dense), rule or ["floor"])
    if not candidates:
        raise ValueError("there is nothing to compare with: give --checkpoint, --quantize or --dense")
    table = Table("model", "perplexity", "KL divergence", "same top token", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    with options.quietly():
        from mxtile.models import quality
        from mxtile.models.reading import opening

        shared: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
        for arguments in candidates.values():
            opening.open_checkpoint(arguments["name_or_path"], Recipe(), shared)
        windows = quality.read_windows(text, opening.read_tokenizer(model, trust_remote_code), tokens)
        shared |= placement
        original = list(quality.predict(mxtile.from_pretrained(model, input_format=None, **shared), windows))
        table.add_row("original", f"{quality.compare(windows, original, original).perplexity:.3f}", "", "")
        for label, arguments in candidates.items():
            gc.collect()  # the model before this one
            loaded = mxtile.from_pretrained(input_format=inputs, **arguments, **shared)
            found = quality.compare(windows, quality.predict(loaded, windows), original)
            table.add_row(label, f"{found.perplexity:.3f}", f"{found.divergence:.4f}", f"{found.agreement:.1%}")
            del loaded
    out.print(table)
