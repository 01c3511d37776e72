"""Reading the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each is padded with empty lines, so that a traceback shows its place in the page."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in _FENCED.finditer(text)
        if block[1] == "python"
    ]


def prose(page):
    return _FENCED.sub("", page.read_text())
