"""The type checker: it resolves names, unrolls repeats and blocks, and gives each layer its node."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.model import Node, Position, Value
from commutant_compiler.layers import KINDS
from commutant_compiler.layers.base import Layer, NewAxes, Types
from commutant_compiler.layers.dense.joins import Concat
from commutant_compiler.layers.linear_lowerings import specialize_linear
from commutant_compiler.layers.ordered.ranks import Sort
from commutant_compiler.spec.document import KeyPath, SpecPath
from commutant_compiler.spec.limits import MAX_CHANNELS, MAX_JOINED, MAX_LAYERS, check_depth
from commutant_compiler.spec.messages import format_names, suggest_name
from commutant_compiler.spec.model import Block, Entry, Repeat, Spec, UseBlock, read_entry
from commutant_compiler.spec.options import EntryOptions
from commutant_compiler.types.groups import Finite, Group
from commutant_compiler.types.index_sets import IndexSet, get_edge_inputs
from commutant_compiler.types.tensors import TensorType, find_kinds_inputs


@dataclass
class _Scope:
    """The state of one expansion of a list of layers."""

    names: dict[str, Value]
    label: str = ""  # prefix of its nodes' names
    key: str = ""  # prefix of its parameters' names
    nesting: tuple[Position, ...] = ()
    rebindable: set[str] = field(default_factory=set)

    def look_up(self, name: str, spec_path: SpecPath) -> Value:
        if name not in self.names:
            raise spec_path.error(
                f"no input or earlier layer is named {name!r} here",
                suggest_name(name, self.names, "The names are"),
            )
        return self.names[name]

    def bind(self, name: str, value: Value, spec_path: SpecPath) -> None:
        if name in self.names and name not in self.rebindable:
            raise spec_path.error(
                f"the name {name!r} is already taken",
                "Choose another. To update a value in each iteration of a `repeat`, list it in `carry`.",
            )
        self.rebindable.discard(name)
        self.names[name] = value


class Expansion:
    def __init__(self, group: Group, inputs: dict[str, TensorType], spec: Spec, root: SpecPath) -> None:
        self.nodes: list[Node] = []
        self.group, self._spec, self._root = group, spec, root
        self._inputs = {name: Value(number, type_) for number, (name, type_) in enumerate(inputs.items())}
        self._sized = {axis for type_ in inputs.values() for axis in type_.axes}
        self._sized |= {axis for axis, factor in group.factors if isinstance(factor, Finite | IndexSet)}
        self._sized |= {axis for edges in get_edge_inputs(group).values() for axis in edges.ends}
        self._iterations: dict[Value, list[Value]] = {}
        self._rank_statistics: dict[Value, Value] = {}
        self._kinds = {self._inputs[a]: self._inputs[b] for a, b in find_kinds_inputs(inputs).items()}
        self._entries: dict[KeyPath, Entry] = {}
        self._layer_counts: dict[KeyPath, int] = {}
        self._shared_blocks: dict[str, str] = {}
        self._tied: dict[str, Types] = {}
        self._blocks = {
            name: Block.read(
                {"layers": data} if isinstance(data, list) else data,
                root.at("blocks", name),
                f"block {name!r}",
            )
            for name, data in spec.blocks.items()
        }

    def run(self) -> tuple[Value, dict[str, Value]]:
        """Return the last layer's result, and the named values of the top-level scope."""
        spec_path = self._root.at("layers")
        for name in self._blocks:
            self._count_block_layers(name, spec_path, ())
        self._count_layers(self._spec.layers, spec_path, ())
        scope = _Scope(dict(self._inputs))
        return self._expand_sequence(
            self._spec.layers, spec_path, scope, next(iter(self._inputs.values()))
        ), scope.names

    def _count_layers(self, layers: list[Any], spec_path: SpecPath, enclosing: tuple[str | None, ...]) -> int:
        """Parse `layers`, and return their expanded count without expanding them."""
        if spec_path.path in self._layer_counts:
            return self._layer_counts[spec_path.path]
        with spec_path.attach_location():
            check_depth(len(enclosing))
        length = 0
        for position, data in enumerate(layers):
            entry = self._entries[(*spec_path.path, position)] = read_entry(
                data, spec_path.at(position), KINDS
            )
            match entry.options:
                case Repeat(times=times, layers=body):
                    inner = self._count_layers(
                        body, entry.spec_path.at("repeat", "layers"), (*enclosing, None)
                    )
                    length += max(times * inner, 1)
                case UseBlock(use=name):
                    length += self._count_block_layers(name, entry.spec_path, enclosing)
                case _:
                    length += 1
            if length > MAX_LAYERS:
                raise entry.spec_path.error(
                    f"this expands to {length:,} layers, past the limit of {MAX_LAYERS:,}", "Reduce `times`."
                )
        self._layer_counts[spec_path.path] = length
        return length

    def _count_block_layers(self, name: str, spec_path: SpecPath, enclosing: tuple[str | None, ...]) -> int:
        if name not in self._blocks:
            remedy = (
                suggest_name(name, self._blocks, "The blocks are") if self._blocks else "Add it to `blocks`."
            )
            raise spec_path.error(f"no block is named {name!r}", remedy)
        if name in enclosing:
            raise spec_path.error(f"block {name!r} uses itself", "Use `repeat` to run it several times.")
        return self._count_layers(self._blocks[name].layers, self._get_block_path(name), (*enclosing, name))

    def _get_block_path(self, name: str) -> SpecPath:
        spec_path = self._root.at("blocks", name)
        return spec_path if isinstance(self._spec.blocks[name], list) else spec_path.at("layers")

    def _expand_sequence(self, layers: list[Any], spec_path: SpecPath, scope: _Scope, value: Value) -> Value:
        with spec_path.attach_location():
            check_depth(len(scope.nesting))
        unnamed: Counter[str] = Counter()
        for position in range(len(layers)):
            entry = self._entries[(*spec_path.path, position)]
            options, name = entry.options, entry.wiring.name
            # Numbers count within a kind, so a new activation or dropout renames no parameter.
            if name and name.isascii() and name.isidentifier():
                key = f"{options.kind}_{name}"
            else:
                key = f"{options.kind}_{unnamed[options.kind]}"
                unnamed[options.kind] += 1
            nesting = (*scope.nesting, _create_position(position, options))
            inner = replace(scope, label=scope.label + (name or key), key=scope.key + key, nesting=nesting)
            sources = [scope.look_up(n, entry.spec_path.at("from")) for n in entry.wiring.sources or ()] or [
                value
            ]
            with entry.spec_path.attach_location():
                if isinstance(options, Repeat):
                    value = self._expand_repeat(options, entry.spec_path.at("repeat"), inner, sources)
                elif isinstance(options, UseBlock):
                    value = self._expand_block(options, entry.spec_path.at("block"), inner, sources)
                else:
                    assert isinstance(options, Layer)
                    value = self._expand_layer(options, entry.spec_path, inner, sources)
            if name and not (isinstance(options, Repeat) and scope.names.get(name) == value):
                scope.bind(name, value, entry.spec_path.at("name"))
        return value

    def _expand_repeat(
        self, repeat: Repeat, spec_path: SpecPath, scope: _Scope, sources: list[Value]
    ) -> Value:
        """Write the final values of `repeat.carry` to `scope.names`, which the enclosing list shares."""
        if len(sources) > 1:
            raise SpecError(
                f"'repeat' takes one value, but is given {len(sources)}", "List the rest in `carry`."
            )
        (value,) = sources
        for name in repeat.carry:
            scope.look_up(name, spec_path.at("carry"))
        body = [self._entries[(*spec_path.path, "layers", index)] for index in range(len(repeat.layers))]
        named = {entry.wiring.name for entry in body}
        implicit = [name for name in dict.fromkeys(repeat.carry) if name not in named]
        if len(implicit) > 1:
            nested = [entry.options for entry in body if isinstance(entry.options, Repeat)]
            implicit = [name for name in implicit if not any(name in inner.carry for inner in nested)]
        if len(implicit) > 1:
            raise spec_path.at("carry").error(
                f"an iteration has one result, which cannot become all of {format_names(implicit)}",
                "Give the layers that compute the others their names, with `name`.",
            )
        iterations = []
        for iteration in range(repeat.times):
            inner = replace(
                scope,
                names=dict(scope.names),
                label=f"{scope.label}.{iteration}.",
                key=f"{scope.key}." if repeat.share else f"{scope.key}.{iteration}.",
                rebindable=set(repeat.carry),
            )
            value = self._expand_sequence(repeat.layers, spec_path.at("layers"), inner, value)
            scope.names.update(
                {name: value if name in implicit else inner.names[name] for name in repeat.carry}
            )
            iterations.append(value)
        self._iterations[value] = iterations
        return value

    def _expand_block(self, use: UseBlock, spec_path: SpecPath, scope: _Scope, sources: list[Value]) -> Value:
        block = self._blocks[use.use]
        sources += [scope.look_up(name, spec_path.at("with")) for name in use.others]
        if len(sources) != len(block.inputs):
            raise SpecError(
                f"block {use.use!r} has the inputs {format_names(block.inputs)}, but is given {len(sources)}",
                "The first is the previous result or `from`; list the others in `with`.",
            )
        if len(set(block.inputs)) < len(block.inputs):
            raise self._root.at("blocks", use.use, "inputs").error("two inputs have one name", "Rename one.")
        key = self._shared_blocks.setdefault(use.use, scope.key) if use.share else scope.key
        names = self._inputs | dict(zip(block.inputs, sources, strict=True))
        inner = _Scope(names, f"{scope.label}.", f"{key}.", scope.nesting)
        return self._expand_sequence(block.layers, self._get_block_path(use.use), inner, sources[0])

    def _expand_layer(self, layer: Layer, spec_path: SpecPath, scope: _Scope, sources: list[Value]) -> Value:
        if not layer.takes_input:
            sources = []
        if layer.takes_iterations and len(sources) == 1 and not layer.get_references():
            if not self._iterations.get(sources[0]):
                raise SpecError(
                    f"{layer.kind!r} does not follow a `repeat`", "Name the other values in `with`."
                )
            sources = list(self._iterations[sources[0]])
        sources += [scope.look_up(name, spec_path.at(layer.kind, "with")) for name in layer.get_references()]
        _check_inputs(layer, tuple(value.type for value in sources))
        kinds = [self._kinds[value] for value in sources if value in self._kinds]
        sources = [
            self._get_rank_statistics(value) if value.type.values else value for value in sources
        ] + kinds
        types = tuple(value.type for value in sources)
        options = spec_path.at(layer.kind)
        layer = layer.resolve_options(self.group, types, lambda name: scope.look_up(name, options).type)
        layer = specialize_linear(layer, self.group, types)
        if len(sources) > MAX_JOINED and not isinstance(layer, Concat):
            raise SpecError(
                f"this layer takes {len(sources):,} values, past the limit of {MAX_JOINED}",
                "Join them in several steps.",
            )
        self._add_axes(layer.new_axes(self.group, types))
        result = layer.result(self.group, types)
        self._check_result(result)
        parameters = tuple(
            replace(p, name=f"{scope.key}.{p.name}") for p in layer.parameters(self.group, types)
        )
        if parameters and self._tied.setdefault(scope.key, types) != types:
            raise SpecError(
                f"this {layer.kind!r} shares its weights, but takes {self._tied[scope.key][0]} at first "
                f"and {types[0]} later",
                "Give it the same type every time, or remove `share`.",
            )
        output = Value(len(self._inputs) + len(self.nodes), result)
        basis = layer.get_linear_basis(self.group, types)
        self.nodes.append(
            Node(
                scope.label,
                layer,
                tuple(sources),
                output,
                parameters,
                basis,
                spec_path.location,
                scope.nesting,
            )
        )
        return output

    def _get_rank_statistics(self, table: Value) -> Value:
        """Return the rank statistics of the input `table`. All layers that compare it share them."""
        if table not in self._rank_statistics:
            name, sort = list(self._inputs)[table.number], Sort()
            codes = Value(len(self._inputs) + len(self.nodes), sort.result(self.group, (table.type,)))
            location = self._root.at("inputs", name).location
            self.nodes.append(Node(f"sorted {name}", sort, (table,), codes, (), None, location))
            self._rank_statistics[table] = codes
        return self._rank_statistics[table]

    def _add_axes(self, axes: NewAxes) -> None:
        for axis, factor in axes.items():
            if axis not in self.group.axes:
                self.group = Group((*self.group.factors, (axis, factor)))
                self._sized.add(axis)
            elif self.group[axis] != factor:
                raise SpecError(
                    f"this layer makes the axis {axis!r}, whose name is taken", "Rename the other."
                )

    def _check_result(self, result: TensorType) -> None:
        for axis in result.axes:
            if axis not in self._sized:
                raise SpecError(
                    f"no input has the axis {axis!r}, so its size is unknown",
                    "Add the axis to an input, or remove it here.",
                )
        if result.channels > MAX_CHANNELS:
            raise SpecError(
                f"the result has {result.channels:,} channels, past the limit of {MAX_CHANNELS:,}",
                "Use fewer channels.",
            )


def _create_position(index: int, options: EntryOptions) -> Position:
    if isinstance(options, Repeat):
        return Position(index, rounds=options.times)
    return Position(index, block=options.use if isinstance(options, UseBlock) else None)


def _check_inputs(layer: Layer, types: Types) -> None:
    if layer.joins and not layer.allows_single_input and len(types) < 2 and not layer.takes_iterations:
        raise SpecError(f"{layer.kind!r} needs another value", f"Name it, as in `{layer.kind}: {{with: h}}`.")
    if not layer.joins and len(types) > 1 + len(layer.get_references()):
        raise SpecError(
            f"{layer.kind!r} takes one value, but is given {len(types) - len(layer.get_references())}",
            "Join them with `concat` or `add` first.",
        )
    for position, value_type in enumerate(types):
        if value_type.values and not layer.compares_input(position):
            raise SpecError(
                f"{layer.kind!r} would read the raw values of {value_type}, which can only be compared",
                "Put a `ranks` layer before it, or remove `values` from the input if its numbers matter.",
            )
        if layer.compares_input(position) and not value_type.values:
            raise SpecError(
                f"{layer.kind!r} compares the values of a table, but is given {value_type}",
                "Name an input that has `values: ordered`, `categorical` or `mixed`.",
            )
        if value_type.categories and not layer.takes_labels:
            raise SpecError(
                f"{layer.kind!r} takes numbers, but is given the labels {value_type}",
                "Put an `embedding` layer before it.",
            )
        if layer.takes_labels and not value_type.categories:
            raise SpecError(
                f"{layer.kind!r} takes labels, but is given {value_type}",
                "Apply it to an input that has `categories`, with `from`.",
            )
