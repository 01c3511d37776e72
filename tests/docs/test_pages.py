import re

import pytest

from mq.protocol.settings import SETTINGS
from tests.docs.pages import PAGES, ROOT, prose


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_table_of_topic_settings_follows_from_their_definitions():
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for setting in SETTINGS:
        default = "unset" if setting.default is None else f"`{setting.show(setting.default)}`"
        rows.append(f"| `{setting.name}` | {default} | {setting.meaning} |")
    table = "\n".join(rows)
    assert f"\n\n{table}\n\n" in (ROOT / "docs/operations/configuration.md").read_text(), table
