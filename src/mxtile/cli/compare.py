import gc
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.table import Table

import mxtile
from mxtile.cli import failures, options, preflight
from mxtile.cli.console import out
from mxtile.formats import get_format
from mxtile.formats.elements import E8M0
from mxtile.models.recipe import Recipe


class _Candidate(NamedTuple):
    label: str
    model: str
    recipe: Recipe


def _has_rules(*formats: str | None) -> bool:
    return any(name and get_format(name).scale == E8M0 for name in formats)


def _recipes(model: str, formats: list[str], dense: str | None, rules: list[str], inputs: Any) -> list[_Candidate]:
    """Return the ways to quantize the model as it loads. Rules multiply only the formats that have any."""
    expert_formats = [options.unless_none(name) for name in formats]
    if dense and not expert_formats:
        expert_formats = [None]
    if rules and not _has_rules(*expert_formats, dense):
        raise ValueError("--rule picks MX scales, so it needs an MX format in --quantize or --dense")
    candidates = []
    for format in dict.fromkeys(expert_formats):
        has_rules = _has_rules(format, dense)
        for rule in dict.fromkeys(rules) if rules and has_rules else ["floor"]:
            parts = [format, rule if has_rules else None, f"dense {dense}" if dense else None]
            label = ", ".join(filter(None, parts)) or "none"
            candidates.append(_Candidate(label, model, Recipe.checked(format, dense, rule, inputs)))
    return candidates


def _check(candidate: _Candidate, reading: dict[str, Any], placement: dict[str, Any]) -> int:
    """Refuse a model that cannot be loaded as asked, and return the size of its vocabulary."""
    from mxtile.models.summary import summarize

    summary = summarize(candidate.model, candidate.recipe, reading, download=True)
    preflight.refuse_idle_options(candidate.model, summary, candidate.recipe, placement["experts_device"] is not None)
    preflight.refuse_too_large(candidate.model, summary, placement)
    return summary.vocabulary


def _empty_table() -> Table:
    table = Table("model", "perplexity", "KL divergence", "same top token", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    return table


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
    as_stored = Recipe.checked(None, input_format=options.unless_none(input_format))
    placement = options.placement(device, experts_device)
    reading: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    original = _Candidate("original", model, Recipe(input_format=None))
    candidates = [_Candidate(name, name, as_stored) for name in dict.fromkeys(checkpoint or ())]
    candidates += _recipes(model, quantize or [], options.unless_none(dense), rule or [], as_stored.input_format)
    if not candidates:
        raise ValueError("there is nothing to compare with: give --checkpoint, --quantize or --dense")

    def load(candidate: _Candidate) -> Any:
        gc.collect()  # the model before this one
        return mxtile.from_pretrained(
            candidate.model, **options.arguments_for(candidate.recipe), **reading, **placement
        )

    table = _empty_table()
    with options.quietly():
        from mxtile.models import quality
        from mxtile.models.reading.opening import read_tokenizer
        from mxtile.models.text import check_vocabulary

        vocabulary = _check(original, reading, placement)
        for candidate in candidates:
            if (other := _check(candidate, reading, placement)) != vocabulary:
                raise ValueError(f"{model} and {candidate.model} have vocabularies of {vocabulary} and {other} tokens")
        with failures.tokenizer_panics(model):
            tokenizer = read_tokenizer(model, trust_remote_code)
            windows = quality.read_windows(text, tokenizer, tokens)
        check_vocabulary([int(window.max()) for window in windows], tokenizer, vocabulary)

        with quality.StoredLogits() as wanted:
            wanted.extend(quality.predict(load(original), windows))
            table.add_row(original.label, f"{quality.compare(windows, wanted, wanted).perplexity:.3f}", "", "")
            for candidate in candidates:
                found = quality.compare(windows, quality.predict(load(candidate), windows), wanted)
                figures = f"{found.perplexity:.3f}", f"{found.divergence:.4f}", f"{found.agreement:.1%}"
                table.add_row(candidate.label, *figures)
    out.print(table)
