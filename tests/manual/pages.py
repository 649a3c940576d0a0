"""The manual's pages, and what they hold."""

import re

from support.processes import ROOT

PAGES = {p: p.read_text("utf-8") for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TUTORIAL = ROOT / "docs/tutorial.md"
GUIDE = ROOT / "docs/internals.md"


def blocks(page, language):
    """Each fenced block's first line number and text."""
    text = PAGES[page]
    for found in re.finditer(rf"(?ms)^```{language}\n(.*?)^```$", text):
        yield text.count("\n", 0, found.start(1)) + 1, found[1]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", PAGES[page])
