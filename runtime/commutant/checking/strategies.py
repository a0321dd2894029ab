"""Hypothesis strategies for sizes, group elements and inputs. `commutant.strategies` publishes them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch
from hypothesis import strategies as st

from commutant.checking.action import GroupElement, Moves
from commutant.checking.cases import Case, Example
from commutant.checking.layout import Layout, get_outer_axes
from commutant.checking.signature import Signature, SpecLike
from commutant_compiler.types.groups import Finite, Positional
from commutant_compiler.types.index_sets import GRAPHS, get_edge_inputs

# For each axis, its one length, or the minimum and the maximum.
Lengths = Mapping[str, int | tuple[int, int]]
Ranges = dict[str, tuple[int, int]]

MAX_BATCH = 3
EDGES_PER_NODE = 3
# The default maximum length is the largest of MAX_LENGTHS that keeps tensors within MAX_ENTRIES per channel.
MAX_LENGTHS = range(3, 13)
MAX_ENTRIES = 1500


def layouts(
    spec: SpecLike, *, lengths: Lengths | None = None, padded: bool | Collection[str] = False
) -> st.SearchStrategy[Layout]:
    """Batch sizes and axis lengths, with unpadded sizes for the `padded` axes (True: all of them)."""
    signature = Signature.of(spec)
    if signature.is_sparse:
        raise ValueError("the strategies draw dense inputs only; `commutant.check` tests sparse models")
    axes = (signature.call_time_axes if padded else ()) if isinstance(padded, bool) else padded
    _require_dynamic_axes(signature, axes, "padded")
    return layouts_within(signature, get_length_ranges(signature, lengths), axes)


def elements(layout: Layout) -> st.SearchStrategy[GroupElement]:
    """Group elements that act on tensors of this layout. They shrink towards the identity."""
    group = layout.group
    axes = (*group.finite(group.axes), *layout.lengths)
    return _draw_moves(layout, axes).map(lambda moves: GroupElement(layout, moves))


def cases(
    spec: SpecLike,
    *,
    lengths: Lengths | None = None,
    padded: bool | Collection[str] = False,
    ties: bool = False,
    dtype: torch.dtype = torch.float64,
) -> st.SearchStrategy[Case]:
    """Inputs for the spec together with a group element. With `ties`, some inputs are small integers."""
    signature = Signature.of(spec)
    drawn = examples(signature, layouts(spec, lengths=lengths, padded=padded), moves=True, ties=ties)
    return drawn.map(lambda example: Case(signature, example, dtype))


def get_length_ranges(signature: Signature, lengths: Lengths | None, min_length: int = 1) -> Ranges:
    """The minimum and maximum length of each dynamic axis."""
    lengths = lengths or {}
    _require_dynamic_axes(signature, lengths, "lengths")
    given = {
        axis: (bounds, bounds) if isinstance(bounds, int) else bounds for axis, bounds in lengths.items()
    }
    for axis, (low, high) in given.items():
        if not 0 <= low <= high:
            raise ValueError(f"lengths['{axis}'] must be a length or (least, greatest), not {lengths[axis]}")

    def get_ranges(max_length: int) -> Ranges:
        # A batch element is one graph, whose edges need something to point to.
        sparse = dict.fromkeys(signature.pointers.values(), (1, max_length)) | {GRAPHS: (1, 1)}
        sparse |= dict.fromkeys(get_edge_inputs(signature.group), (min_length, EDGES_PER_NODE * max_length))
        overrides = {**(sparse if signature.is_sparse else {}), **given}
        return {axis: overrides.get(axis, (min_length, max_length)) for axis in signature.call_time_axes}

    def fits(max_length: int) -> bool:
        layout = Layout(
            signature.group, 1, {axis: high for axis, (_, high) in get_ranges(max_length).items()}, {}
        )
        return all(math.prod(layout.shape(value.axes)) <= MAX_ENTRIES for value in signature.types)

    return get_ranges(max(filter(fits, MAX_LENGTHS), default=MAX_LENGTHS.start))


def _require_dynamic_axes(signature: Signature, axes: Collection[str], argument: str) -> None:
    for axis in axes:
        if axis not in signature.call_time_axes:
            known = ", ".join(signature.call_time_axes) or "none"
            raise ValueError(
                f"{argument} names '{axis}', but the axes that are sized at call time are: {known}"
            )


@st.composite
def layouts_within(draw: st.DrawFn, signature: Signature, ranges: Ranges, padded: Collection[str]) -> Layout:
    batch = draw(st.integers(1, MAX_BATCH))
    layout = Layout(signature.group, batch, {axis: draw(st.integers(*ranges[axis])) for axis in ranges}, {})
    for axis, length in layout.lengths.items():
        if axis in padded:
            table = layout.sizes[axis] = layout.get_valid_sizes(axis)
            for copy in _list_copies(layout, axis):
                table[copy] -= draw(st.integers(0, length - ranges[axis][0]))
    return layout


@st.composite
def examples(
    draw: st.DrawFn,
    signature: Signature,
    shapes: st.SearchStrategy[Layout],
    *,
    moves: bool = False,
    ties: bool = False,
    new_weights: st.SearchStrategy[bool] | None = None,
) -> Example:
    # The draws whose number is fixed come first, so that shrinking a size does not shift them.
    # From 100 on, Hypothesis mixes in the constants of whichever modules are loaded, which defeats seeding.
    seed = draw(st.integers(0, 99)) + 100 * draw(st.integers(0, 99))
    tied = ties and draw(st.sampled_from([False, False, False, True]))
    reweighted = new_weights is not None and draw(new_weights)
    missing = bool(signature.tables) and draw(st.booleans())
    maps = bool(signature.tables) and moves and draw(st.sampled_from([False, True, True, True]))
    layout = draw(shapes)
    return Example(
        layout.batch,
        layout.lengths,
        {axis: table.tolist() for axis, table in layout.sizes.items()},
        draw(_draw_moves(layout, signature.axes)) if moves else {},
        seed,
        tied,
        reweighted,
        missing,
        maps,
    )


@st.composite
def _draw_moves(draw: st.DrawFn, layout: Layout, axes: Collection[str]) -> Moves:
    moves: Moves = {}
    for axis in (axis for axis in axes if not isinstance(layout.group[axis], Positional)):
        factor, sizes = layout.group[axis], layout.get_valid_sizes(axis)
        for copy in _list_copies(layout, axis):
            if isinstance(factor, Finite):
                identity = []
                move = (
                    draw(st.lists(st.sampled_from(range(len(factor.generators)))))
                    if factor.generators
                    else []
                )
            else:
                identity = list(range(int(sizes[copy])))
                move = draw(st.permutations(identity))
            if move != identity:
                moves.setdefault(axis, {})[copy] = move
    return moves


def _list_copies(layout: Layout, axis: str) -> list[tuple[int, ...]]:
    """The (batch element, *outer indices) of each valid copy of the axis."""
    return [tuple(copy) for copy in layout.mask(get_outer_axes(layout.group, axis)).nonzero().tolist()]
