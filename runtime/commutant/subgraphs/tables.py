"""The extents and tables of a model's families, for one graph or batch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch

from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.subgraphs.arrays import Ints, as_array, convert_to_integers, get_loops, repeat_elements, xp
from commutant.subgraphs.records import get_record_format
from commutant.subgraphs.search import MAX_ROWS, Subgraphs, TooManySubgraphs
from commutant_compiler.types.families import (
    Copies,
    Domains,
    Family,
    Labels,
    Link,
    Occurrences,
    Pairs,
    Role,
    TupleLayout,
    Tuples,
    get_tuple_family,
)
from commutant_compiler.types.groups import Group
from commutant_compiler.types.index_sets import SUBGRAPHS, format_rows_key, get_argument_name, get_edge_inputs


def get_label_argument(group: Group, name: str) -> str:
    return get_argument_name(group, name, "attr") if name in get_edge_inputs(group) else name


def flatten_labels(tensor: torch.Tensor, name: str, count: int) -> Ints:
    if tensor.numel() != count:
        raise ValueError(
            f"a template reads {name}, which needs {count} labels but has shape {list(tensor.shape)}"
        )
    return as_array(tensor).ravel()


def list_search_arguments(group: Group) -> list[str]:
    """The arguments of a call, beside the edges, that its tables depend on."""
    return [SUBGRAPHS, *(get_label_argument(group, name) for name in get_record_format(group).labels)]


def get_subgraphs(
    group: Group, indices: Mapping[str, torch.Tensor], extents: Extents, tables: AuxiliaryInputs
) -> Subgraphs:
    """Return a call's subgraphs: read from the records in `indices`, or else searched lazily."""
    record_format = get_record_format(group)
    edges = {name: as_array(tables[format_rows_key(name)][1:3]) for name in record_format.lists}
    labels = {
        name: flatten_labels(indices[get_label_argument(group, name)], name, extents[axis])
        for name, axis in record_format.labels.items()
    }
    subgraphs = Subgraphs(extents[record_format.nodes], edges, labels, extents)
    if SUBGRAPHS in indices:
        record_format.read(as_array(indices[SUBGRAPHS]), subgraphs)
    return subgraphs


class FamilyTables:
    """Builds the tables of a group's families, on the CPU."""

    def __init__(self, group: Group, subgraphs: Subgraphs) -> None:
        self._group, self._subgraphs = group, subgraphs
        self._overlaps: dict[str, tuple[Ints, Ints, Ints]] = {}
        self._starts: dict[tuple[str, int], Ints] = {}

    def add_to(self, extents: Extents, tables: AuxiliaryInputs, device: torch.device) -> None:
        for axis, factor in self._group.factors:
            if isinstance(factor, Tuples):
                extents[axis] = int(self._get_first_rows(factor.domains, factor.order)[-1])
            elif isinstance(factor, Link | TupleLayout):
                table = (
                    self._build_link_table(factor)
                    if isinstance(factor, Link)
                    else self._build_layout_table(factor)
                )
                extents[axis], tables[axis] = table.shape[1], torch.as_tensor(table, device=device)

    def compute_graph_indices(self, axis: str, graph_of: torch.Tensor) -> torch.Tensor:
        """The graph of each tuple, from that of each node."""
        tuple_family = get_tuple_family(self._group, axis)
        assert tuple_family
        family, order = tuple_family
        sets, graphs = self._subgraphs.get_domains(family), as_array(graph_of)
        if family.kind == "domains":
            if not graphs.any():
                return graph_of.new_zeros(int(self._get_first_rows(family, order)[-1]))
            if not sets.sizes.all():
                raise ValueError(
                    f"domain {int(sets.sizes.argmin())} of {family.over!r} is empty, so it is in no graph"
                )
        owners = graphs[sets.members[sets.starts[:-1]]]
        if family.kind == "domains" and (repeat_elements(owners, sets.sizes) != graphs[sets.members]).any():
            raise ValueError(f"a domain of {family.over!r} spans two graphs; number domains across the batch")
        return torch.as_tensor(repeat_elements(owners, sets.sizes**order), device=graph_of.device)

    def _get_overlap(self, pairs: Pairs) -> tuple[Ints, Ints, Ints]:
        if pairs.name not in self._overlaps:
            subgraphs = self._subgraphs
            self._overlaps[pairs.name] = get_loops().compute_intersections(
                *subgraphs.get_paired_sets(pairs), *subgraphs.get_pairs(pairs), subgraphs.nodes
            )
        return self._overlaps[pairs.name]

    def _get_originals(self, domains: Copies | Occurrences) -> tuple[Family, Ints]:
        """The family that the domains come from, and their indices in it."""
        if isinstance(domains, Occurrences):
            return domains.family, xp.where(self._get_sizes(domains.family) == domains.greatest)[0]
        pairs, right = domains.pairs, domains.side == "right"
        return pairs.right if right else pairs.left, self._subgraphs.get_pairs(pairs)[right]

    def _get_sizes(self, domains: Domains) -> Ints:
        if isinstance(domains, Family):
            return self._subgraphs.get_domains(domains).sizes
        if isinstance(domains, Pairs):
            return self._get_overlap(domains)[0]
        assert isinstance(domains, Copies | Occurrences)
        family, domain_indices = self._get_originals(domains)
        return self._get_sizes(family)[domain_indices]

    def _get_first_rows(self, domains: Domains, order: int) -> Ints:
        """Where each domain's tuples start, and then their number."""
        if (domains.name, order) not in self._starts:
            sizes = self._get_sizes(domains)
            _require_rows(domains, sizes, [order])
            self._starts[domains.name, order] = get_loops().compute_starts(sizes, order)
        return self._starts[domains.name, order]

    def _get_endpoint(self, over: Domains, role: Role, order: int) -> tuple[Ints, Ints, Ints]:
        """For each domain of `over`, the set that has its tuples: first row, size, and positions in it."""
        sizes = self._get_sizes(over)
        if isinstance(over, Pairs) and role != "own":
            right = role.startswith("right")
            copies = Copies(f"{over.name}_{role}", over.greatest, over, "right" if right else "left")
            family, domain_indices = self._get_originals(copies)
            first_rows = (
                self._get_first_rows(copies, order)
                if "copy" in role
                else self._get_first_rows(family, order)[domain_indices]
            )
            return first_rows, self._get_sizes(copies), self._get_overlap(over)[1 + right]
        starts = self._get_first_rows(over, 1)
        positions = xp.arange(int(starts[-1])) - repeat_elements(starts[:-1], sizes)
        if isinstance(over, Copies) and role == "original":
            family, domain_indices = self._get_originals(over)
            return self._get_first_rows(family, order)[domain_indices], sizes, positions
        return self._get_first_rows(over, order), sizes, positions

    def _build_link_table(self, link: Link) -> Ints:
        sizes, (counts, *labels) = self._get_sizes(link.over), _get_label_arrays(link.slots)
        _require_rows(link.over, sizes, counts.tolist())
        lengths = sizes[:, None] ** counts
        table = xp.empty((3 + (len(counts) > 1), int(lengths.sum())), dtype=xp.int64)
        for column, role, column_labels in zip(table, link.roles, labels, strict=False):
            get_loops().fill_column(
                column,
                sizes,
                column_labels,
                counts,
                *self._get_endpoint(link.over, role, column_labels.shape[1]),
            )
        table[2] = repeat_elements(sizes, lengths.sum(1))
        if len(counts) > 1:
            table[3] = repeat_elements(xp.tile(xp.arange(len(counts)), (len(sizes),)), lengths.ravel())
        return table

    def _build_layout_table(self, layout: TupleLayout) -> Ints:
        family, domain_indices = self._get_originals(layout.occurrences)
        size, order = layout.occurrences.greatest, layout.order
        rows = (self._get_first_rows(family, order)[domain_indices, None] + xp.arange(size**order)).ravel()
        flat = xp.arange(len(rows))
        positions = [flat // size**power % size for power in reversed(range(order))]
        return xp.stack([rows, flat // size**order, *positions])


@lru_cache(maxsize=256)
def _get_label_arrays(slots: tuple[tuple[Labels, Labels], ...]) -> tuple[Ints, ...]:
    """Each slot's number of labels, then its labels in either column."""
    counts = convert_to_integers([len({*first, *second}) for first, second in slots])
    return counts, *(convert_to_integers(column) for column in zip(*slots, strict=True))


def _require_rows(domains: Domains, sizes: Ints, orders: list[int]) -> None:
    if len(sizes) * sum(domains.greatest**order for order in orders) <= MAX_ROWS:
        return
    rows = sum(float((xp.asarray(sizes, dtype=xp.float64) ** order).sum()) for order in orders)
    if rows > MAX_ROWS:
        raise TooManySubgraphs(
            f"the tuples of {domains.name!r} need {rows:,.0f} rows, past the limit of {MAX_ROWS:,}. "
            "Use a lower order, smaller subgraphs or a smaller batch"
        )
