"""The reference pages cover every layer, option, command and public name."""

import inspect
import re

import pytest
import typer.main

import commutant
from commutant.cli import app
from commutant_compiler.layers import KINDS
from commutant_compiler.spec.factors import WORDS
from commutant_compiler.spec.model import Spec, Wiring
from tests.docs.pages import DOCS, read_page

COMMANDS = typer.main.get_command(app).commands


def find_code_words(text):
    """Return the words in the inline code spans of `text`."""
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    return {word for span in re.findall("`([^`]+)`", prose) for word in re.findall(r"-{0,2}\w[\w-]*", span)}


def find_missing(names, text):
    return sorted(set(names) - find_code_words(text))


def get_section(page_name, heading):
    """Return the text under a third-level heading, or "" if there is no such heading."""
    pattern = rf"^### {heading}\n.*?(?=^##+ |\Z)"
    match = re.search(pattern, read_page(DOCS / page_name), re.MULTILINE | re.DOTALL)
    return match[0] if match else ""


@pytest.mark.parametrize("kind", KINDS)
def test_layer_reference_has_every_option(kind):
    section = get_section("layers.md", f"`{kind}`")
    if match := re.search(r"Options: as for \[(`\w+`)\]", section):
        section += get_section("layers.md", match[1])
    assert find_missing([kind, *KINDS[kind].list_keys()], section) == []


def test_every_spec_key_is_described():
    definitions = commutant.json_schema()["$defs"]
    keys = {name: [*definition.get("properties", ())] for name, definition in definitions.items()}
    keys_by_page = {
        "spec.md": [
            *Spec.list_keys(),
            *Wiring.list_keys(),
            *keys["Input"],
            *keys["Block"],
            *WORDS,
            *keys["FactorSpec"],
        ],
        "groups.md": keys["GraphSpec"],
        "graphs.md": keys["FamilySpec"],
    }
    for page_name, page_keys in keys_by_page.items():
        assert find_missing(page_keys, read_page(DOCS / page_name)) == [], page_name


def test_api_page_lists_every_public_name():
    attributes = [name for name in vars(commutant.Model) if not name.startswith("_")]
    assert find_missing([*commutant.__all__, *attributes], read_page(DOCS / "api.md")) == []


@pytest.mark.parametrize(
    ("name", "page_name"),
    [
        *((name, "api.md") for name in ("compile", "Linear", "save", "load", "separate")),
        ("check", "checking.md"),
    ],
)
def test_every_argument_is_described(name, page_name):
    parameters = inspect.signature(getattr(commutant, name)).parameters
    assert find_missing(parameters, read_page(DOCS / page_name)) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_option_is_described(name):
    overview = re.search(rf"^\| `commutant {name}\b.*", read_page(DOCS / "api.md"), re.MULTILINE)
    words = find_code_words(overview[0] + get_section("api.md", name))
    options = [parameter.opts for parameter in COMMANDS[name].params if parameter.param_type_name == "option"]
    assert [spellings for spellings in options if words.isdisjoint(spellings)] == []
