"""The search results of one graph, as one integer array in the graph's local indices.

The records of a batch are simply concatenated. Each starts with a header: the signature of the spec's
families, its length, a count for each axis, a checksum for each sparse input, and the length of each section.
The sections are followed by a checksum for each input whose labels a template reads. Data sets store records,
so the layout and the signature are a file format.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from commutant.subgraphs.arrays import Ints, convert_to_integers, get_loops, xp
from commutant.subgraphs.search import Sets, Subgraphs
from commutant_compiler.types.families import list_families, list_pairings
from commutant_compiler.types.groups import Group, cache_per_group
from commutant_compiler.types.index_sets import SUBGRAPHS, get_edge_inputs, get_node_axis

FORMAT_VERSION = 1


class RecordFormat:
    def __init__(self, group: Group) -> None:
        self.nodes, self.pairings = get_node_axis(group), list_pairings(group)
        paired = (family for pairs in self.pairings for family in (pairs.left, pairs.right))
        self.families = list(dict.fromkeys((*list_families(group), *paired)))
        self.searched = [family for family in self.families if family.is_searched]
        # The sparse inputs that are read, each with the axis of its second endpoint.
        self.lists = {f.over: get_edge_inputs(group)[f.over].ends[1] for f in self.families if f.over}
        self.labels = {f.labelled_by: self.nodes for f in self.families if f.labelled_by}
        self.labels |= {f.over: f.over for f in self.families if f.edge_labelled}
        self._input_axes = list(dict.fromkeys((self.nodes, *self.lists, *self.lists.values())))
        self._counted_axes = [*self._input_axes, *(family.name for family in self.searched)]
        # For each section, the axis that its entries index, if any.
        self._sections = [axis for _ in self.searched for axis in ("", self.nodes)]
        self._sections += [family.name for pairs in self.pairings for family in (pairs.left, pairs.right)]
        self._header = 2 + len(self._counted_axes) + len(self.lists) + len(self._sections)
        self.signature = zlib.crc32(repr((FORMAT_VERSION, self.families, self.pairings)).encode()) >> 1

    def write(self, subgraphs: Subgraphs) -> Ints:
        sets = [subgraphs.get_domains(family) for family in self.searched]
        sections = [part for each in sets for part in (each.sizes, each.members)]
        sections += [side for pairs in self.pairings for side in subgraphs.get_pairs(pairs)]
        counts = [
            *(subgraphs.extents[axis] for axis in self._input_axes),
            *(len(each.sizes) for each in sets),
        ]
        axis_counts = dict(zip(self._counted_axes, convert_to_integers(counts)[:, None], strict=True))
        edge_checksums = [int(each[0]) for each in self._compute_edge_checksums(subgraphs, axis_counts)]
        trailer = self._compute_label_checksums(subgraphs, axis_counts)
        lengths = [len(section) for section in sections]
        record_length = self._header + sum(lengths) + len(trailer)
        header = [self.signature, record_length, *counts, *edge_checksums, *lengths]
        return xp.asarray(xp.concatenate([convert_to_integers(header), *sections, *trailer]), dtype=xp.int32)

    def read(self, records: Ints, subgraphs: Subgraphs) -> None:
        """Validate a batch's `records` against its graphs, and load them into `subgraphs`."""
        readable, starts = get_loops().find_record_starts(records, self.signature, self._header)
        _require(readable, "was not made for this model's families and overlaps")
        fields = list(records[xp.arange(2, self._header)[:, None] + starts])
        counts = dict(zip(self._counted_axes, fields, strict=False))
        hashes = fields[len(counts) : len(counts) + len(self.lists)]
        section_lengths = fields[len(counts) + len(hashes) :]
        sizes_match = all(counts[axis].sum() == subgraphs.extents[axis] for axis in self._input_axes)
        _require(sizes_match, "was made for other numbers of nodes or edges")
        for stored, computed in zip(hashes, self._compute_edge_checksums(subgraphs, counts), strict=True):
            _require(bool((stored == computed).all()), "was made for other edges")
        if self.labels:
            trailer_starts = starts + self._header + sum(section_lengths)
            if (trailer_starts == starts + records[starts + 1]).any():
                return  # A record without label checksums cannot be verified, so `subgraphs` searches again.
            for index, computed in enumerate(self._compute_label_checksums(subgraphs, counts)):
                is_current = bool((records[trailer_starts + index] == computed).all())
                _require(is_current, f"was made for other labels of {list(self.labels)[index]!r}")
        sections, starts = [], starts + self._header
        for axis, lengths in zip(self._sections, section_lengths, strict=True):
            sections.append(
                get_loops().concatenate_sections(
                    records, starts, lengths, counts[axis] if axis else 0 * lengths
                )
            )
            starts = starts + lengths
        parts = iter(zip(sections[::2], sections[1::2], strict=True))
        subgraphs.domains.update((family.name, Sets(*next(parts))) for family in self.searched)
        subgraphs.pairs.update((pairs.name, next(parts)) for pairs in self.pairings)

    def _compute_edge_checksums(self, subgraphs: Subgraphs, counts: Mapping[str, Ints]) -> list[Ints]:
        """For each edge list, the checksum of every graph."""
        return [
            get_loops().compute_checksums(
                *subgraphs.edges[name], counts[name], counts[self.nodes], counts[end]
            )
            for name, end in self.lists.items()
        ]

    def _compute_label_checksums(self, subgraphs: Subgraphs, counts: Mapping[str, Ints]) -> list[Ints]:
        """For each label input, the checksum of every graph."""
        checksums = []
        for name, axis in self.labels.items():
            labels, offsets = subgraphs.labels[name], 0 * counts[axis]  # batching does not offset labels
            checksums.append(get_loops().compute_checksums(labels, labels, counts[axis], offsets, offsets))
        return checksums


@cache_per_group
def get_record_format(group: Group) -> RecordFormat:
    return RecordFormat(group)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(
            f"{SUBGRAPHS!r} {reason}. Apply FindSubgraphs(model) after any transform that changes the graph"
        )
