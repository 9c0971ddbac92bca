"""`mxtile compare` holds only the tokens that it uses, and one window of logits."""

import io
import random
import re
import weakref
from pydoc_data.topics import topics

import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import mxtile
from mxtile.models import quality
from mxtile.models.text import leading_tokens

PROSE = topics["specialnames"][:30_000]


def trained(kind):
    """A tokenizer that puts special tokens at both ends of a text."""
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    if kind == "byte-level BPE":
        inner, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        inner.pre_tokenizer = pre_tokenizers.ByteLevel()
    elif kind == "BPE across words":
        inner, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
    else:
        inner, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.train_from_iterator(PROSE.splitlines(keepends=True), trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("kind", ["byte-level BPE", "BPE across words", "WordPiece"])
def test_the_leading_tokens_are_those_of_the_whole_text(kind):
    tokenizer = trained(kind)
    rng = random.Random(0)
    for text in (PROSE, "the object" + " " * 20_000 + PROSE[:500], "a " * 2030 + "x" * 9000 + " b c", "one two", ""):
        whole = tokenizer(text)["input_ids"]
        at_first_cut = len(tokenizer(text[:4096])["input_ids"])
        counts = [2, 4, *range(max(1, at_first_cut - 3), at_first_cut + 2), len(whole), len(whole) + 1, 10**12]
        for count in [*counts, rng.randint(1, len(whole))]:
            assert leading_tokens(io.StringIO(text), tokenizer, count) == whole[:count], (text[:20], count)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.add_tokenizer(tiny.saved("mixtral", tmp_path_factory.mktemp("model")))


def test_a_huge_file_costs_no_more_than_its_first_tokens(source, command, tmp_path):
    words = " ".join(f"w{token}" for token in torch.randint(1, 96, (9000,)))
    (tmp_path / "short.txt").write_text(" ".join(words.split()[:40]))
    with (tmp_path / "huge.txt").open("w") as stream:
        stream.write(words)
        stream.truncate(1 << 40)  # A hole takes no room on the disk.
    short, huge = (
        command("compare", source, tmp_path / name, "--quantize", "int8", "--tokens", 40)
        for name in ("short.txt", "huge.txt")
    )
    assert short[0] == 0 and huge == short


def test_figures_over_several_windows_match_float64_and_no_window_of_logits_is_kept(
    source, command, tmp_path, monkeypatch
):
    ids = torch.randint(1, 96, (235,))
    (tmp_path / "text.txt").write_text(" ".join(f"w{token}" for token in ids))
    predict = quality.predict
    made = []

    def watched(model, windows):
        for logits in predict(model, windows):
            assert sum(each() is not None for each in made) <= 2
            made.append(weakref.ref(logits))
            yield logits

    monkeypatch.setattr(quality, "WINDOW", 50)
    monkeypatch.setattr(quality, "predict", watched)
    code, out, err = command("compare", source, tmp_path / "text.txt", "--quantize", "int4")
    assert (code, len(made)) == (0, 10), err

    with torch.no_grad():
        theirs, ours = (
            torch.cat([model(window[None]).logits[0, :-1] for window in ids.split(50)]).double().log_softmax(-1)
            for model in (tiny.plain(source), mxtile.from_pretrained(source, "int4"))
        )
    targets = torch.cat([window[1:] for window in ids.split(50)])
    expected = [
        torch.nn.functional.nll_loss(theirs, targets).exp(),
        torch.nn.functional.nll_loss(ours, targets).exp(),
        torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        100 * (ours.argmax(1) == theirs.argmax(1)).double().mean().round(decimals=3),
    ]
    figures = [float(figure) for figure in re.findall(r"\d+\.\d+", out)]
    assert figures == pytest.approx(torch.stack(expected).tolist(), rel=1e-4, abs=1e-4)


def test_stored_logits_keep_their_type_and_bits():
    windows = [torch.randn(5, 7).bfloat16(), torch.randn(1, 7), torch.randn(7, 3).half().T]
    with quality.StoredLogits() as stored:
        stored.extend(windows)
        for ours, again, theirs in zip(stored, stored, windows, strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs) and torch.equal(again, theirs)


def test_a_checkpoint_that_is_named_like_a_format_keeps_its_row(source, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "int8").symlink_to(source)
    (tmp_path / "text.txt").write_text("w1 w2 w3")
    out = command("compare", source, "text.txt", "--checkpoint", "int8", "--quantize", "int8")[1]
    assert [line.split()[0] for line in out.splitlines()] == ["model", "original", "int8", "int8"]
