"""Every example runs as written, and every link leads somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from conftest import python

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES, SCRIPTS = (
    {name: re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.S) for name, path in PAGES.items()}
    for language in ("python", "sh")
)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(page, tmp_path):
    assert python("\n".join([*EXAMPLES[page], "print('done')"]), cwd=tmp_path, **ONE_RANK).endswith("done")


@pytest.mark.parametrize("page", [name for name, scripts in SCRIPTS.items() if scripts])
def test_commands_run(page, command, tmp_path, monkeypatch):
    """With a tiny Granite for the real one. Benchmarks and launches of several ranks have tests of their own."""
    monkeypatch.chdir(tmp_path)
    tiny.add_tokenizer(tiny.saved("granitemoe", tmp_path / GRANITE))
    for line in "".join(SCRIPTS[page]).replace("\\\n", "").replace("$MODEL", GRANITE).splitlines():
        if line.startswith("python -c"):
            subprocess.run(shlex.quote(sys.executable) + line.removeprefix("python"), shell=True, check=True)
        elif line.startswith("mxtile") and not line.startswith("mxtile bench"):
            code, _, err = command(*shlex.split(line, comments=True)[1:])
            assert code == 0, f"{line}: {err}"


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
