"""The types of a spec's inputs, and the axes that its sparse inputs add to the group."""

from __future__ import annotations

from typing import Any

from commutant_compiler.basis.partitions import MAX_ORDER
from commutant_compiler.errors import SpecError
from commutant_compiler.spec.document import SpecPath
from commutant_compiler.spec.model import Input
from commutant_compiler.types.groups import Axes, Group, Positional, Symmetric, Within
from commutant_compiler.types.index_sets import GRAPHS, SUBGRAPHS, Edges, Graphs, get_argument_name
from commutant_compiler.types.tensors import COLUMN_KINDS, TensorType, find_kinds_inputs

SPARSE_ARGUMENTS = (SUBGRAPHS, "batch", "ptr", "num_graphs", "num_nodes", "num_relations")


def read_inputs(group: Group, inputs: dict[str, Any], root: SpecPath) -> tuple[Group, dict[str, TensorType]]:
    spec_paths = {name: root.at("inputs", name) for name in inputs}
    entries = {name: Input.read(data, spec_paths[name], f"input {name!r}") for name, data in inputs.items()}
    edges = {}
    for name, options in entries.items():
        if options.sparse:
            with spec_paths[name].attach_location():
                edges[name] = _build_edges(group, name, options)
    reserved = ["sizes"]
    if edges:
        if GRAPHS in group.axes:
            raise root.at("group").error(f"a sparse model has its own axis {GRAPHS!r}", "Rename the axis.")
        graphs = Graphs(nodes=next(iter(edges.values())).ends[0])
        group = Group((*group.factors, *edges.items(), (GRAPHS, graphs)))
        reserved += SPARSE_ARGUMENTS
        for name, sparse in edges.items():
            parts = ["index", *["type"] * len(sparse.ends[2:]), *["attr"] * sparse.valued]
            parts += ["weight"] * sparse.weighted
            names = [get_argument_name(group, name, part) for part in parts]
            if names[0] in reserved:
                raise spec_paths[name].error(
                    f"an earlier input is passed as {names[0]!r}", "Rename this one."
                )
            reserved += names
    types = {}
    for name, options in entries.items():
        with spec_paths[name].attach_location():
            if name == "self":
                raise SpecError("PyTorch cannot pass a module an input named 'self'", "Rename the input.")
            if name in reserved and not options.sparse:
                purpose = " for padded batches" if name == "sizes" else " that describes the graph"
                raise SpecError(f"{name!r} is the model's argument{purpose}", "Rename the input.")
            types[name] = _infer_input_type(group, name, options)
    for table, name in find_kinds_inputs(types).items():
        if name in types:
            raise spec_paths[name].error(
                f"{name!r} is the model's argument for the column kinds of {table!r}", "Rename the input."
            )
        types[name] = TensorType(types[table].axes[1:], 1, len(COLUMN_KINDS))
    return group, types


def read_output(group: Group, name: str, data: Any, spec_path: SpecPath) -> TensorType:
    """Parse the output type of a model that is not compiled from a spec. The syntax is that of inputs."""
    options = Input.read(data, spec_path, f"output {name!r}")
    with spec_path.attach_location():
        if options.sparse:
            raise SpecError(
                "an output cannot be sparse", "Put it on a sparse input's edges, as in `axes: [edges]`."
            )
        if options.values:
            raise SpecError("an output cannot have 'values'", "Remove it: an output holds ordinary numbers.")
        return _infer_input_type(group, name, options)


def _require_axes(group: Group, name: str, options: Input) -> Axes:
    axes = options.resolve_axes(group, MAX_ORDER)
    if axes is None:
        raise SpecError(f"input {name!r} needs 'axes' or 'order'", "Add one, as in `axes: [n, n]`.")
    return axes


def _build_edges(group: Group, name: str, options: Input) -> Edges:
    ends = _require_axes(group, name, options)
    if not (name.isascii() and name.isidentifier()) or name in (*group.axes, GRAPHS, "batch", "rows"):
        raise SpecError(
            f"a sparse input gives its name to the axis of its edges, and {name!r} cannot be that",
            "Choose a name of letters, digits and underscores that no axis has, such as 'edges'.",
        )
    if len(ends) not in (2, 3) or (ends[2:] and ends[2] in ends[:2]):
        raise SpecError(
            f"a sparse input cannot lie over [{', '.join(ends)}]",
            "Give the axes of the source, the target and optionally the relation, as in [n, n] or [n, n, r].",
        )
    if any(type(group[axis]) is not Symmetric for axis in ends[:2]) or isinstance(
        group[ends[-1]], Within | Positional
    ):
        raise SpecError(
            "the nodes of a sparse input need a symmetric axis, and its relations a symmetric or finite one",
            "Use a group such as `S_n` or `S_n x S_r`.",
        )
    return Edges(ends=ends, valued=_has_features(options), weighted=options.weighted)


def _has_features(options: Input) -> bool:
    return bool(options.channels or options.categories or options.values)


def _infer_table_type(group: Group, name: str, axes: Axes, options: Input) -> TensorType:
    if options.categories:
        raise SpecError(
            f"input {name!r} has both 'values' and 'categories'",
            "Keep 'categories' for labels that always mean the same, or 'values' for those that do not.",
        )
    if not axes:
        raise SpecError(
            f"input {name!r} has no axis to compare its values along", "Add one, as in `axes: [n]`."
        )
    if 0 in group.owners(axes):
        raise SpecError(
            f"input {name!r} has no columns, since each {axes[0]!r} has its own copy of an inner axis",
            "Give the table a row for each value.",
        )
    if options.values == "mixed" and (len(axes) < 2 or (options.channels or 1) > 1):
        raise SpecError(
            f"the columns of the mixed table {name!r} must lie along an axis, not along its channels",
            "Write `axes: [n, f]` with no 'channels'. The axis `f: {trivial: 5}` holds five fixed columns.",
        )
    return TensorType(axes, options.channels or 1, values=options.values)


def _infer_input_type(group: Group, name: str, options: Input) -> TensorType:
    if options.weighted and (not options.sparse or _has_features(options)):
        raise SpecError(
            f"{name!r} has `weighted: true`, which needs a sparse input with no features",
            "Remove it, and declare the weights as an input with `axes: [edges]` and `channels: 1`.",
        )
    axes = (name,) if options.sparse else _require_axes(group, name, options)
    if options.values:
        return _infer_table_type(group, name, axes, options)
    if (options.channels and options.categories) or not (
        options.channels or options.categories or options.sparse
    ):
        raise SpecError(
            f"input {name!r} needs either 'channels' or 'categories'",
            "Give 'channels' for numbers, or 'categories' for integer labels.",
        )
    return TensorType(axes, options.channels or 1, options.categories)
