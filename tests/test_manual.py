"""The manual's links, its size, and its site."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
GENERATED = {"commands.md", "config.md", "flags.md", "recipes.md"}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them. The site's build checks its own."""
    found = tokens(page)
    titles = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in (child for parent in tokens(page) for child in parent.children or ()):
        link = urlsplit(unquote(token.attrGet("href") or token.attrGet("src") or ""))
        target = page.parent / link.path if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            yield link.geturl()


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b.c`\n\n[x](#a-bc) [x](a.md#gone) [x](b.md) ![x](c.png)")
    assert list(broken_links(page)) == ["a.md#gone", "b.md", "c.png"]


def test_the_files_that_code_and_manual_name_exist():
    code = [*ROOT.glob("launcher/**/*.py"), *ROOT.glob("launcher/**/*.yaml")]
    text = "".join(path.read_text() for path in [*code, *ROOT.glob("conf/**/*.yaml"), *MANUAL])
    named = set(
        re.findall(r"(?<![\w/])(?:docs|launcher|tests|benchmarks)/[\w/-]+\.(?:md|py)", text)
    )
    assert len(named) > 10
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_stays_short():
    words = sum(len(page.read_text().split()) for page in MANUAL if page.name not in GENERATED)
    assert words <= 32_600


@pytest.mark.slow
def test_the_site_builds_and_can_be_searched(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], check=True, cwd=ROOT)
    assert "checkpoint.mirror" in (tmp_path / "search/search_index.json").read_text()
