"""The entries of a spec's `families`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, StrictInt, StrictStr

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.document import SpecPath
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.spec.options import Options, Position, allow_single_item
from commutant_compiler.types.families import (
    MAX_DOMAIN_SIZE,
    Family,
    Shape,
    Tuples,
    create_node_family,
    list_families,
)
from commutant_compiler.types.groups import Graph, Group
from commutant_compiler.types.index_sets import get_edge_inputs, get_node_axis, is_sparse
from commutant_compiler.types.tensors import TensorType

MAX_TEMPLATE_SIZE = 64
WORDS = ("nodes", "edges")
MIN_SIZES: dict[Shape, int] = {"paths": 1, "stars": 2, "cliques": 1, "cycles": 3}

Size = Annotated[StrictInt, Field(ge=1, le=MAX_TEMPLATE_SIZE)]
Sizes = Annotated[tuple[Size, ...], Field(min_length=1, max_length=2), allow_single_item(Size)]
Vertex = Annotated[StrictInt, Field(ge=0, lt=MAX_TEMPLATE_SIZE)]
_SIZES = "of this many nodes, or of [min, max]."


class FamilySpec(Options):
    """A family of induced subgraphs, one for each set of vertices. `nodes` and `edges` take no options."""

    paths: Sizes | None = Field(None, description=f"Paths {_SIZES}")
    stars: Sizes | None = Field(None, description=f"Stars {_SIZES}")
    cliques: Sizes | None = Field(None, description=f"Cliques {_SIZES}")
    cycles: Sizes | None = Field(None, description=f"Chordless cycles {_SIZES}")
    template: tuple[tuple[Vertex, Vertex], ...] | None = Field(
        None, min_length=1, description="The edges of a connected graph on 0, 1, 2, ..."
    )
    domains: StrictStr | None = Field(
        None, description="A sparse input over [n, m], which lists the nodes of each element of m."
    )
    labels: tuple[Position, ...] | None = Field(
        None, description="The label of each of the template's nodes."
    )
    by: StrictStr | None = Field(None, description="The input that has the nodes' labels, if several could.")
    edge_labels: tuple[Position, ...] | None = Field(None, description="The label of each template edge.")
    over: StrictStr | None = Field(None, description="The sparse input to search, if several could be.")


def read_families(
    group: Group, inputs: dict[str, TensorType], entries: dict[str, Any], root: SpecPath
) -> Group:
    """Return `group` extended with one axis per family."""
    for name, data in entries.items():
        spec_path = root.at("families", name)
        with spec_path.attach_location():
            _require_name(group, name)
            if isinstance(data, str) and data not in WORDS:
                remedy = "Write `nodes`, `edges`, or a mapping such as {cycles: [3, 8]}."
                raise SpecError(f"unknown family {data!r}", remedy)
        data = {"cliques": 2} if data == "edges" else data
        options = None if data == "nodes" else FamilySpec.read(data, spec_path, f"family {name!r}")
        with spec_path.attach_location():
            family = (
                _build_family(group, inputs, name, options)
                if options
                else create_node_family(get_node_axis(group))
            )
        given = family.name if family.kind == "domains" else ""
        group = Group((*group.factors, (name, Tuples(domains=family, order=0, stands_for=given))))
    return group


def parse_size_range(sizes: tuple[int, ...], subject: str) -> range:
    if sizes[0] > sizes[-1]:
        raise SpecError(f"{subject} runs from {sizes[0]} down to {sizes[-1]}", "Write [min, max].")
    return range(sizes[0], sizes[-1] + 1)


def _require_name(group: Group, name: str) -> None:
    if not is_sparse(group):
        raise SpecError(
            "families need a sparse graph, but the spec has none",
            "Add an input such as `edges: {axes: [n, n], sparse: true}`.",
        )
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in (*group.axes, "batch", "rows", "strip"):
        raise SpecError(
            f"a family gives its name to an axis, and {name!r} cannot be that",
            "Choose a name of letters, digits and underscores that no axis or sparse input has.",
        )


def _build_family(group: Group, inputs: dict[str, TensorType], name: str, options: FamilySpec) -> Family:
    kinds = (*MIN_SIZES, "template", "domains")
    given = [kind for kind in kinds if getattr(options, kind) is not None]
    if len(given) != 1:
        raise SpecError(
            f"family {name!r} has {format_names(given) if given else 'no kind'}",
            f"Give one of {format_names(kinds)}.",
        )
    needs = {"labels": "template", "edge_labels": "template", "by": "labels"}
    for key, needed in needs.items():
        if getattr(options, key) is not None and getattr(options, needed) is None:
            raise SpecError(f"family {name!r} has {key!r} but no {needed!r}", f"Remove {key!r}.")
    if options.domains is not None:
        return _build_domain_family(group, options)
    nodes = get_node_axis(group)
    graphs = [axis for axis, edges in get_edge_inputs(group).items() if edges.ends[:2] == (nodes, nodes)]
    over = _select_input(options.over, graphs, f"sparse input over [{nodes}, {nodes}]", "over")
    if options.template:
        return _attach_labels(_build_template_family(name, over, options), inputs, nodes, options)
    (shape,) = (shape for shape in MIN_SIZES if shape in given)
    sizes = parse_size_range(getattr(options, shape), repr(shape))
    if sizes[0] < MIN_SIZES[shape]:
        raise SpecError(
            f"{shape} have at least {MIN_SIZES[shape]} nodes, not {sizes[0]}", "Increase the minimum size."
        )
    return Family(name, sizes[-1], shape, sizes[0], over)


def _select_input(given: str | None, candidates: list[str], description: str, key: str) -> str:
    if not candidates:
        raise SpecError(f"this family needs a {description}, but the spec has none", "Add one.")
    if given is None and len(candidates) > 1:
        raise SpecError(
            f"this family could use any of {format_names(candidates)}", f"Select one with `{key}`."
        )
    if given is not None and given not in candidates:
        raise SpecError(
            f"{given!r} is not a {description}", suggest_name(given, candidates, "The choices are")
        )
    return given or candidates[0]


def _build_domain_family(group: Group, options: FamilySpec) -> Family:
    if options.over is not None:
        raise SpecError("a family of given domains is not searched for", "Remove 'over'.")
    nodes, inputs = get_node_axis(group), get_edge_inputs(group)
    incidences = [axis for axis, edges in inputs.items() if edges.ends[0] == nodes != edges.ends[1]]
    over = _select_input(options.domains, incidences, f"sparse input from {nodes} to another axis", "domains")
    if any(family.name == inputs[over].ends[1] for family in list_families(group)):
        raise SpecError(
            f"the axis {inputs[over].ends[1]!r} is another family's domains already",
            "Give each family of domains an axis of its own.",
        )
    return Family(inputs[over].ends[1], MAX_DOMAIN_SIZE, "domains", 1, over)


def _build_template_family(name: str, over: str, options: FamilySpec) -> Family:
    import networkx as nx

    assert options.template
    edges = [(min(edge), max(edge)) for edge in options.template]
    size = max(head for _, head in edges) + 1
    if len(set(edges)) < len(edges) or any(tail == head for tail, head in edges):
        raise SpecError(
            "the template has a loop or a repeated edge", "List each edge once, in one direction."
        )
    graph = nx.Graph(edges)
    if len(graph) < size or not nx.is_connected(graph):
        raise SpecError(
            f"the template does not connect all its nodes, 0 to {size - 1}",
            "Number them from 0, and use one family for each connected part.",
        )
    for key, count, noun in (("labels", size, "nodes"), ("edge_labels", len(edges), "edges")):
        if (labels := getattr(options, key)) is not None and len(labels) != count:
            raise SpecError(f"{key!r} has {len(labels)} entries for {count} {noun}", "Give one for each.")
    ordered, colors = zip(
        *sorted(zip(edges, options.edge_labels or [0] * len(edges), strict=True)), strict=True
    )
    template = Graph(size, ordered, options.labels or (0,) * size, colors)
    return Family(name, size, "template", size, over, template)


def _attach_labels(
    family: Family, inputs: Mapping[str, TensorType], nodes: str, options: FamilySpec
) -> Family:
    if options.labels:
        candidates = [name for name, value in inputs.items() if value.axes == (nodes,) and value.categories]
        source = _select_input(options.by, candidates, f"input over [{nodes}] with `categories`", "by")
        _require_categories(options.labels, source, inputs[source])
        family = replace(family, labelled_by=source)
    if options.edge_labels:
        _require_categories(options.edge_labels, family.over, inputs[family.over])
        family = replace(family, edge_labelled=True)
    return family


def _require_categories(labels: tuple[int, ...], name: str, value: TensorType) -> None:
    if max(labels) >= (value.categories or 0):
        raise SpecError(
            f"the template has the label {max(labels)}, but input {name!r} has {value.categories or 'no'} "
            "categories",
            "Correct the label, or the input's `categories`.",
        )
