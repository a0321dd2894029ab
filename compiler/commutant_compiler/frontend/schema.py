"""The JSON Schema of a spec, for editors."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter

from commutant_compiler.layers import KINDS
from commutant_compiler.spec.families import WORDS, FamilySpec
from commutant_compiler.spec.groups import build_group_schema
from commutant_compiler.spec.model import Block, Input, Repeat, Spec, Wiring
from commutant_compiler.spec.options import EntryOptions

Schema = dict[str, Any]


def json_schema() -> Schema:
    """Return the schema of keys and values. Names, types and sizes are checked at compile time."""
    group = build_group_schema()
    types: list[Any] = [Spec, Input, Block, Wiring, group, FamilySpec, *KINDS.values()]
    generated, shared = TypeAdapter.json_schemas(
        [(type_, "validation", TypeAdapter(type_)) for type_ in types]
    )
    schemas = {type_: schema for (type_, _), schema in generated.items()}
    definitions = shared["$defs"]
    spec, wiring = definitions.pop(Spec.__name__), definitions.pop(Wiring.__name__)

    # The models leave these nested values open, since each is read by its own class.
    entry = {"$ref": "#/$defs/Entry"}
    for parent in (spec, definitions[Block.__name__], definitions[Repeat.__name__]):
        parent["properties"]["layers"]["items"] = entry
    spec["properties"]["group"] |= schemas[group]
    spec["properties"]["inputs"]["additionalProperties"] = schemas[Input]
    spec["properties"]["families"]["additionalProperties"] = {
        "anyOf": [{"enum": list(WORDS)}, schemas[FamilySpec]]
    }
    spec["properties"]["blocks"]["additionalProperties"] = {
        "anyOf": [schemas[Block], {"type": "array", "items": entry, "minItems": 1}]
    }

    kinds = {
        name: _build_kind_schema(kind, schemas[kind], definitions[kind.__name__])
        for name, kind in KINDS.items()
    }
    definitions["Entry"] = {
        "anyOf": [
            {"enum": [name for name, kind in KINDS.items() if "required" not in definitions[kind.__name__]]},
            {
                "type": "object",
                "properties": kinds | wiring["properties"],
                "additionalProperties": False,
                "oneOf": [{"required": [name]} for name in KINDS],
            },
        ]
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **spec, "$defs": definitions}


def _build_kind_schema(kind: type[EntryOptions], reference: Schema, options: Schema) -> Schema:
    forms = [reference]
    if kind.shorthand:
        forms.append(options["properties"][kind.shorthand])
    if "required" not in options:
        forms.append({"type": "null"})
    return {"description": options["description"], "anyOf": forms}
