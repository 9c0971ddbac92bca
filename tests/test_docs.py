"""Every Python example runs as written, and every link leads somewhere."""

import re
from pathlib import Path

import pytest
from conftest import python

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S) for name, path in PAGES.items()}
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(page, tmp_path):
    assert python("\n".join([*EXAMPLES[page], "print('done')"]), cwd=tmp_path, **ONE_RANK).endswith("done")


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
