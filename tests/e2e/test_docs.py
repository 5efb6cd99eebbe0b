"""The manual's links lead somewhere, and its API examples run."""

import re
import sys

import pytest

from tests.harness.launcher import PAGES, ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_api_examples(local):
    page = (ROOT / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(import .*?)```", page, re.S)
    printed = [local.call("-c", text, program=[sys.executable]).stdout for text in examples]
    assert [text.splitlines()[-1] for text in printed] == ["[0.0, 0.5]", "0"]
