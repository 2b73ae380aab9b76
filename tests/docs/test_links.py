import re

import pytest

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    targets = [(page.parent / (path or page.name), anchor) for path, anchor in links(page)]
    assert [(to, anchor) for to, anchor in targets if not to.exists() or (anchor and anchor not in anchors(to))] == []


def test_the_readme_leads_to_every_page():
    assert {ROOT / path for path, _ in links(PAGES[0])} >= set(PAGES[1:])


def test_every_source_file_that_the_internals_name_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/internals.md").read_text())
    folders = [ROOT, *ROOT.glob("*/specfleet_*"), ROOT / "api"]
    assert [path for path in named if not any((folder / path).exists() for folder in folders)] == []
