"""Parses the README and the pages in docs/."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of its opening fence
    language: str
    text: str

    @property
    def file_name(self):
        """A first line such as `# model.yaml` names the file to save the block in."""
        match = re.match(r"# ([\w-]+\.(?:yaml|py))\n", self.text)
        return match and match[1]


def read_page(page):
    return page.read_text(encoding="utf-8")


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(read_page(page))


def get_blocks(page):
    """Return the code blocks. An indented block has the language `sh`."""
    return [
        Block(page, token.map[0] + 1, token.info.strip() if token.type == "fence" else "sh", token.content)
        for token in parse_page(page)
        if token.type in ("fence", "code_block")
    ]


def get_inline_tokens(page, *types):
    return [child for token in parse_page(page) for child in token.children or () if child.type in types]


def get_links(page):
    return [
        child.attrs.get("href") or child.attrs["src"]
        for child in get_inline_tokens(page, "link_open", "image")
    ]


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    parsed, slug_counts, slugs = parse_page(page), Counter(), set()
    for position, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(child.content for child in parsed[position + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            slugs.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return slugs
