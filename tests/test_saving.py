"""A checkpoint's folder: what comes along with the weights, and that nothing is lost however writing ends."""

import copy
import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import saving
import tiny
import torch
from huggingface_hub import ModelCard, constants
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import mxtile
from mxtile.models.writing import destination, folders, in_memory, staging

ways = pytest.mark.parametrize("write", saving.WAYS)
README = "---\nlicense: apache-2.0\n---\n# Modèle\n\nIts makers' words.\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.saved("qwen3_moe", tmp_path_factory.mktemp("original"), num_hidden_layers=1)


@pytest.fixture
def source(original, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(original, tmp_path / "source")


def format_in(folder, **options):
    return mxtile.from_pretrained(folder, **options).model.layers[0].mlp.experts.down.format


@ways
def test_a_shipped_generation_config_survives(write, source, tmp_path):
    """transformers refuses to save sampling settings without do_sample, which published models have."""
    shipped = {"_from_model_config": True, "eos_token_id": [2, 20, 30], "temperature": 0.9, "top_p": 0.95}
    (source / "generation_config.json").write_text(json.dumps(shipped))
    settings = mxtile.from_pretrained(write(source, tmp_path / "out")).generation_config
    assert {key: getattr(settings, key) for key in shipped} == shipped


def test_companions_come_along_and_other_weights_do_not(source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.add_tokenizer(source))
    tokenizer.chat_template = templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(source)
    kept = "USAGE_POLICY", "licence", "tokenizer.model.v3", "preprocessor_config.json", "encoding/encode.py"
    left = "pytorch_model.bin", "hf_quant_config.json", ".git/x.json", "original/a.json", "original/model.safetensors"
    for name in kept + left:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    (source / "encoding/loop").symlink_to(source)
    out = saving.by_converting(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).chat_template == templates
    assert {name for name in kept + left if (out / name).exists()} == set(kept)

    # A template of the model that was there before must not pass for the new one's.
    (out / "encoding/mine.txt").write_text("mine")
    shutil.rmtree(source / "additional_chat_templates")
    saving.by_converting(source, out, overwrite=True)
    assert AutoTokenizer.from_pretrained(out).chat_template == templates["default"]
    assert (out / "encoding/mine.txt").read_text() == "mine"


@pytest.mark.parametrize("text", [README, "\ufeff" + README.replace("\n", "\r\n")])
@ways
def test_the_card_keeps_the_readme_and_the_licence(write, text, source, tmp_path):
    (source / "README.md").write_bytes(text.encode())
    (source / "LICENSE").write_text("terms")
    once = write(source, tmp_path / "once")
    twice = write(once, tmp_path / "twice", None, "int8")
    for out, dense in ((once, "floats"), (twice, "`int8`")):
        card = ModelCard((out / "README.md").read_text("utf-8-sig"))
        assert card.data.license == "apache-2.0" and (out / "LICENSE").read_text() == "terms"
        assert card.text.count("# Modèle\n\nIts makers' words.\n") == card.text.count("mxtile.from_pretrained(") == 1
        assert f"- Experts: `mxfp4`\n- Dense layers: {dense}\n" in card.text


def test_a_readme_in_the_destination_is_kept(source, tmp_path):
    (source / "README.md").write_text(README, "utf-8")
    out = tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("---\nlicense: mit\n---\nMy notes.\n")
    for folder in (out, out, source, source):
        saving.by_saving(source, folder)
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "mit"
    assert [card.text.count(each) for each in ("My notes.", "makers'", "apache-2.0", "# Quantized")] == [1] * 4
    assert [(source / "README.md").read_text("utf-8").count(each) for each in ("makers'", "# Quantized")] == [1, 1]


def test_saving_leaves_no_stale_weights(source):
    model = mxtile.from_pretrained(source, "mxfp4")
    for name in ("notes.txt", "tokenizer.json", "pytorch_model.bin", "hf_quant_config.json"):
        (source / name).write_text("{}")
    others = {"config.json", "generation_config.json", "README.md", "notes.txt", "tokenizer.json"}
    for size in ("50KB", "200KB", "1GB"):
        model.save_pretrained(source, max_shard_size=size)
        weights = {"model.safetensors"}
        if size != "1GB":
            index = "model.safetensors.index.json"
            weights = {index, *json.loads((source / index).read_text())["weight_map"].values()}
        assert saving.files(source).keys() == others | weights
        assert torch.equal(tiny.logits(mxtile.from_pretrained(source)), tiny.logits(model))


def test_variants_share_a_folder_only_if_they_share_its_config(source, tmp_path):
    model = mxtile.from_pretrained(source, "mxfp4")
    with pytest.raises(FileExistsError, match="quantized differently"):
        model.save_pretrained(source, variant="small")
    model.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out", variant="small", max_shard_size="100KB")
    assert format_in(tmp_path / "out") == format_in(tmp_path / "out", variant="small") == "mxfp4"


def test_a_failed_save_leaves_the_old_checkpoint(source, monkeypatch):
    model, before, save = mxtile.from_pretrained(source, "mxfp4"), saving.files(source), folders.save_file

    def fill_the_disk(tensors, path, metadata):
        save(tensors, path, metadata)
        if len(list(path.parent.glob("shard*"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folders, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(source, max_shard_size="50KB")
    assert saving.files(source) == before


def test_what_cannot_be_saved_is_refused(source, tmp_path):
    model = mxtile.from_pretrained(source, "mxfp4")
    with pytest.raises(FileExistsError, match="not a folder"):
        model.save_pretrained(source / "config.json")
    with pytest.raises(ValueError, match="state_dict differs"):
        model.save_pretrained(tmp_path / "out", state_dict={})
    model.save_pretrained(tmp_path / "out", is_main_process=False, state_dict=model.state_dict())
    with pytest.raises(ValueError, match="q_proj has an adapter on it"):
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj"]))
        adapted.get_base_model().save_pretrained(tmp_path / "out")
    (source / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.save_pretrained(source)
    model.model.norm.to("meta")
    with pytest.raises(ValueError, match=r"model\.norm\.weight has no values"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pushing_uploads_the_checkpoint_alone(source, monkeypatch):
    uploads = {}

    class Hub:
        def __init__(self, token):
            self.repo_id = "someone/model"

        def create_repo(self, repo_id, **options):
            return self

        def upload_folder(self, repo_id, folder_path, allow_patterns, **options):
            uploads[repo_id] = {path.name for pattern in allow_patterns for path in folder_path.glob(pattern)}

    monkeypatch.setattr(in_memory, "HfApi", Hub)
    for name in ("private.txt", "private.py", "LICENSE"):
        (source / name).write_text("text")
    mxtile.from_pretrained(source, "mxfp4").save_pretrained(source, push_to_hub=True, repo_id="model")
    expected = {"config.json", "generation_config.json", "model.safetensors", "README.md", "LICENSE"}
    assert uploads == {"someone/model": expected}


def test_a_rule_that_would_do_nothing_is_refused(original, command, tmp_path):
    source = saving.by_converting(original, tmp_path / "mxfp4")
    code, _, err = command("quantize", source, tmp_path / "out", "--dense", "int8", "--rule", "mse")
    assert code == 1 and "--rule picks MX scales" in err


def test_quantize_works_into_a_mount_point(original, command, tmp_path, monkeypatch):
    """Nothing can be moved across one, and its parent may be read-only."""
    out, rename = tmp_path / "volume", os.rename
    (out / "lost+found").mkdir(parents=True)

    def within_a_device(old, new):
        assert list(tmp_path.iterdir()) == [out]
        if out not in Path(old).parents or out not in Path(new).parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(old, new)

    monkeypatch.setattr(os, "rename", within_a_device)
    assert command("quantize", original, out)[0] == 0
    assert command("quantize", original, out, "--format", "int8", "--overwrite")[0] == 0
    assert format_in(out) == "int8" and not list(out.glob(".*"))


@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, 128 + signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_closed_terminal_leaves_nothing_but_does_not_stop_nohup(
    handler, status, original, command, tmp_path, monkeypatch
):
    save = folders.save_file
    monkeypatch.setattr(folders, "save_file", lambda *args: (save(*args), os.kill(os.getpid(), signal.SIGHUP)))
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        assert command("quantize", original, tmp_path / "out")[0] == status
    finally:
        assert signal.signal(signal.SIGHUP, previous) is handler
    assert [path.name for path in tmp_path.iterdir()] == ([] if status else ["out"])


def put(folder, content):
    for name, text in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def killed_at(step, action):
    """Run an action in a child that is killed just before that change of a folder. Return whether it got so far."""
    if (child := os.fork()) == 0:
        try:
            steps = itertools.count()

            def mortal(function):
                def call(*args, **kwargs):
                    if next(steps) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*args, **kwargs)

                return call

            for name in ("rename", "unlink", "rmdir"):
                setattr(os, name, mortal(getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


OLD = {"config.json": "old", "model.safetensors": "old", "tokenizer.json": "old", "docs/mine.md": "mine"}
NEW = {"config.json": "new", "model-1-of-1.safetensors": "new", "tokenizer.json": "new", "docs/new.md": "new"}


@pytest.mark.parametrize("old", [None, {}, OLD], ids=["absent", "empty", "checkpoint"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(old, tmp_path):
    def write(out):
        with staging.staged(out, destination.stale_model) as folder:
            put(folder, NEW)

    def content(out):
        visible = (path for path in out.rglob("*") if path.is_file() and staging.SCRATCH not in path.parts)
        return {str(path.relative_to(out)): path.read_text() for path in visible}

    states = old or {}, NEW | ({"docs/mine.md": "mine"} if old else {})
    for step in itertools.count():
        out = tmp_path / str(step) / "out"
        (out.parent if old is None else out).mkdir(parents=True)
        put(out, old or {})
        if not killed_at(step, lambda out=out: write(out)):
            break
        assert content(out) in states or not (out / "config.json").exists()
        killed_at(step % 5, lambda out=out: staging.recover(out))
        staging.recover(out)
        assert content(out) in states
        assert not list(out.parent.rglob(".*"))
    assert step >= 3 and content(out) == states[1]


@pytest.mark.parametrize("start", ["absent", "empty", "checkpoint"])
def test_the_same_command_works_after_a_kill(start, original, command, tmp_path):
    out = tmp_path / "out"
    if start != "absent":
        out.mkdir()
    if start == "checkpoint":
        saving.by_converting(original, out)

    def write():
        with staging.staged(out, destination.stale_model) as folder:
            put(folder, NEW)

    assert killed_at(0 if start == "absent" else 3, write)
    assert list(tmp_path.rglob(".*")) and not (out / "config.json").exists()
    flags = ["--overwrite"] if start == "checkpoint" else []
    assert command("quantize", original, out, "--format", "int8", *flags)[0] == 0
    assert format_in(out) == "int8" and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("exists", [False, True])
def test_a_live_run_is_not_disturbed(exists, original, command, tmp_path):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with staging.staged(out, destination.stale_model) as folder:
        put(folder, NEW)
        code, _, err = command("quantize", original, out, "--overwrite")
        assert code == 1 and "another process is writing" in err
        assert command("quantize", original, tmp_path / "out2")[0] == 0
    assert all((out / name).read_text() == text for name, text in NEW.items())


def linked(folder, target, link, only="*"):
    shutil.copytree(target, folder)
    for path in target.glob(only):
        (folder / path.name).unlink()
        link(path, folder / path.name)
    return folder


@pytest.mark.parametrize("only", ["*", "*.safetensors", "generation_config.json"])
def test_a_source_behind_links_is_not_overwritten(only, source, command, tmp_path):
    middle = linked(tmp_path / "middle", source, os.symlink, only)
    view = linked(tmp_path / "view", middle, os.symlink, only)
    (tmp_path / "alias").symlink_to(source)
    before = saving.files(tmp_path)
    for out in (source, middle, tmp_path / "alias"):
        code, _, err = command("quantize", view, out, "--overwrite")
        assert code == 1 and "holds the original model" in err
    assert saving.files(tmp_path) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_to_the_source_are_replaced_and_not_written_through(link, source, tmp_path):
    (source / "README.md").write_text("text")
    before = saving.files(source)
    assert format_in(saving.by_converting(source, linked(tmp_path / "a", source, link), overwrite=True)) == "mxfp4"
    assert format_in(saving.by_saving(source, linked(tmp_path / "b", source, link))) == "mxfp4"
    assert saving.files(source) == before


def test_the_cache_of_the_hub_is_read_and_never_written(source, command, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--tiny", "a" * 40
    put(source, {"additional_chat_templates/rag.jinja": "rag"})
    put(repository, {"refs/main": commit})
    blobs = shutil.copytree(source, repository / "blobs")
    snapshot = shutil.copytree(blobs, repository / "snapshots" / commit, copy_function=os.symlink)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = saving.files(repository)
    for out in (snapshot, blobs):
        code, _, err = command("quantize", "someone/tiny", out, "--overwrite")
        assert code == 1 and "Hub's cache" in err
    with pytest.raises(ValueError, match="Hub's cache"):
        saving.by_saving("someone/tiny", snapshot)
    assert command("quantize", "someone/tiny", tmp_path / "out")[::2] == (0, "")
    assert (tmp_path / "out/additional_chat_templates/rag.jinja").read_text() == "rag"
    assert "made from `someone/tiny`" in (saving.by_saving("someone/tiny", tmp_path / "b") / "README.md").read_text()
    assert saving.files(repository) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("file/out", "cannot write"),
        ("loop", "form a loop"),
        ("out --dense int9", "--dense must be one of"),
    ],
)
def test_a_bad_destination_or_option_gets_one_line(arguments, message, original, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("loop").symlink_to("loop")
    code, _, err = command("quantize", original, *arguments.split())
    assert code == 1 and err.count("\n") == 1 and message in err
    assert sorted(os.listdir()) == ["file", "loop"]
