"""The code in the manual runs, and its links lead somewhere."""

import re

import pytest
import torch

import prefetch
import prefetch.augment
import prefetch.distributed
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def test_code_and_links_are_found():
    readme = PAGES[0].read_text()
    assert BLOCK.search(readme) and ("docs/api.md", "") in LINK.findall(readme)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    with torch.random.fork_rng([]):
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # for true line numbers
            exec(compile(padding + block[1], str(page), "exec"), namespace)
    namespace.clear()  # stops the workers of its loaders


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    readme, api = PAGES[0].read_text(), (ROOT / "docs/api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    names = prefetch.__all__ + prefetch.augment.__all__ + prefetch.distributed.__all__
    assert [name for name in names if not re.search(rf"`{name}\b", api)] == []
