"""The targets of links and the scripts in commands exist."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.block_runner import parse_commands
from tests.docs.pages import DOCS, PAGES, ROOT, get_anchors, get_blocks, get_inline_tokens, get_links

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def get_local_links(page):
    for link in map(urlsplit, get_links(page)):
        if not link.scheme:
            yield (page.parent / unquote(link.path)).resolve() if link.path else page, unquote(link.fragment)


@parametrize_pages
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in get_local_links(page)
        if not file.exists() or (anchor and anchor not in get_anchors(file))
    ]
    assert broken == []


def test_every_page_and_image_is_linked():
    linked = {file for page in PAGES for file, _ in get_local_links(page) if file != page}
    assert [file.name for file in (*PAGES[1:], *DOCS.rglob("*.png")) if file not in linked] == []


@parametrize_pages
def test_scripts_exist(page):
    lines = [" ".join(arguments) for block in get_blocks(page) for arguments in parse_commands(block)]
    text = "\n".join(lines + [span.content for span in get_inline_tokens(page, "code_inline")])
    scripts = re.findall(r"\b(?:examples|benchmarks|docs|tests)/[\w/]+\.py", text)
    scripts += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [script for script in scripts if not (ROOT / script).is_file()] == []
