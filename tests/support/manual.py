"""The manual's pages and examples, for the tests that run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    (path,) = DOCS.rglob(name)
    return path.read_text(encoding="utf-8")


def blocks(name):
    """Each fenced block of a page, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)


def example(name, holding):
    (code,) = [code for _, code in blocks(name) if holding in code]
    return code
