"""The manual's links and source paths exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "infra/README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_every_source_path_in_the_manual_exists():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    paths = re.findall(r"(?<![\w/])((?:platform|models|tests|benchmarks|infra)/[\w/]+\.py)", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
