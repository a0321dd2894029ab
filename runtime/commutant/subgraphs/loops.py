"""The integer loops of the subgraph search.

A search backend compiles them for arrays, or interprets them on lists.
Sets of vertices come as `starts` and `members`: set s is members[starts[s]:starts[s + 1]].
A search returns whether it finished within its limits, then its results.
"""

from __future__ import annotations

from typing import Any

Ints = Any
CHECKSUM_MODULUS = 2**31 - 1


def zeros(length: int) -> Ints:
    return [0] * length


def ensure_capacity(values: Ints, capacity: int) -> Ints:
    if capacity <= len(values):
        return values
    resized = zeros(2 * capacity)
    for index in range(len(values)):
        resized[index] = values[index]
    return resized


def all_below(values: Ints, limit: int) -> bool:
    inside = True
    for value in values:
        inside &= 0 <= value < limit
    return inside


def compute_starts(sizes: Ints, power: int) -> Ints:
    starts = zeros(len(sizes) + 1)
    for index in range(len(sizes)):
        starts[index + 1] = starts[index] + sizes[index] ** power
    return starts


def group_by_key(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """For each key, the positions that have it, in increasing order."""
    sizes = zeros(count)
    for key in keys:
        sizes[key] += 1
    starts, positions = compute_starts(sizes, 1), zeros(len(keys))
    for index in range(len(keys) - 1, -1, -1):
        sizes[keys[index]] -= 1
        positions[starts[keys[index]] + sizes[keys[index]]] = index
    return starts, positions


def build_adjacency(tails: Ints, heads: Ints, labels: Ints, nodes: int) -> tuple[Ints, Ints, Ints]:
    """Each node's neighbors, and the labels of the edges to them, without directions, loops or repeats.

    An edge that is listed with several labels has the largest.
    """
    edges = len(tails)
    endpoints = zeros(2 * edges)
    for edge in range(edges):
        endpoints[edge], endpoints[edges + edge] = tails[edge], heads[edge]
    bounds, arcs = group_by_key(endpoints, nodes)
    starts, neighbors, kept_labels = zeros(nodes + 1), zeros(2 * edges), zeros(2 * edges)
    last_slots, count = zeros(nodes), 0  # one more than where each node was last entered
    for node in range(nodes):
        for arc in arcs[bounds[node] : bounds[node + 1]]:
            other = endpoints[(arc + edges) % (2 * edges)]
            if other != node:
                if last_slots[other] <= starts[node]:
                    neighbors[count], last_slots[other] = other, count + 1
                    count += 1
                kept_labels[last_slots[other] - 1] = max(
                    kept_labels[last_slots[other] - 1], labels[arc % edges]
                )
        starts[node + 1] = count
    return starts, neighbors, kept_labels


def find_cycles(
    starts: Ints, neighbors: Ints, min_size: int, max_size: int, step_budget: int, limit: int
) -> tuple[bool, Ints, Ints]:
    """The chordless cycles' sizes and vertices. Each is found from its first node, which is then removed."""
    nodes = len(starts) - 1
    sizes, members, count, used = zeros(8), zeros(64), 0, 0
    degrees, removed, removal_stack = zeros(nodes), zeros(nodes), zeros(nodes)
    # How many nodes of the path, after its first, each node is adjacent to; and whether the first is.
    adjacent_counts, closes = zeros(nodes), zeros(nodes)
    path, cursor = zeros(max_size + 1), zeros(max_size + 1)
    stack_size = 0
    for node in range(nodes):
        degrees[node] = starts[node + 1] - starts[node]
        if degrees[node] < 2:
            removed[node], removal_stack[stack_size] = 1, node
            stack_size += 1
    for first in range(nodes):
        while stack_size:  # a node with fewer than two neighbors left is on no further cycle
            stack_size -= 1
            node = removal_stack[stack_size]
            for other in neighbors[starts[node] : starts[node + 1]]:
                degrees[other] -= 1
                if degrees[other] < 2 and not removed[other]:
                    removed[other], removal_stack[stack_size] = 1, other
                    stack_size += 1
        if removed[first]:
            continue
        removed[first], removal_stack[0], stack_size = 1, first, 1
        for other in neighbors[starts[first] : starts[first + 1]]:
            closes[other] = first + 1
        depth, path[0], cursor[0] = 0, first, starts[first]
        while depth >= 0:
            last = path[depth]
            if cursor[depth] == starts[last + 1]:
                if depth:
                    for other in neighbors[starts[last] : starts[last + 1]]:
                        adjacent_counts[other] -= 1
                    removed[last] = 0
                depth -= 1
                continue
            node = neighbors[cursor[depth]]
            cursor[depth] += 1
            step_budget -= 1
            if step_budget < 0 or used > limit:
                return False, sizes, members
            if removed[node] or adjacent_counts[node] > 1:
                continue
            path[depth + 1] = node
            if depth and closes[node] == first + 1:
                if depth + 2 >= min_size and node > path[1]:
                    sizes, members = (
                        ensure_capacity(sizes, count + 1),
                        ensure_capacity(members, used + depth + 2),
                    )
                    for index in range(depth + 2):
                        members[used + index] = path[index]
                    sizes[count] = depth + 2
                    count, used = count + 1, used + depth + 2
            elif depth + 2 < max_size:
                depth += 1
                cursor[depth], removed[node] = starts[node], 1
                for other in neighbors[starts[node] : starts[node + 1]]:
                    adjacent_counts[other] += 1
    return used <= limit, sizes[:count], members[:used]


def find_matches(
    starts: Ints, neighbors: Ints, edge_labels: Ints, labels: Ints, plan: Ints, step_budget: int, limit: int
) -> tuple[bool, Ints]:
    """The induced matches of a template, whose nodes are in the order of the search.

    A row of the plan has a node's label and an earlier neighbor. Then, for each earlier node, it has one
    more than the label of the edge to it, or zero; and then whether its match must be the smaller one.
    """
    size, nodes = len(plan), len(starts) - 1
    members, used = zeros(64), 0
    path, cursor = zeros(size), zeros(size)
    # A node has a bit for each node of the path that it is adjacent to, and one more than its index there.
    adjacency_bits, path_positions, expected_bits = zeros(nodes), zeros(nodes), zeros(size)
    labeled = False
    for depth in range(size):
        for earlier in range(depth):
            if plan[depth, 2 + earlier]:
                expected_bits[depth] |= 1 << earlier
            labeled |= plan[depth, 2 + earlier] > 1
    for label in edge_labels:
        labeled |= label != 0
    depth = 0
    while depth >= 0:
        if cursor[depth] == (starts[path[plan[depth, 1]] + 1] if depth else nodes):
            depth -= 1
            if depth >= 0:
                path_positions[path[depth]] = 0
                for other in neighbors[starts[path[depth]] : starts[path[depth] + 1]]:
                    adjacency_bits[other] ^= 1 << depth
            continue
        node = neighbors[cursor[depth]] if depth else cursor[depth]
        cursor[depth] += 1
        step_budget -= 1
        if step_budget < 0 or used > limit:
            return False, members
        if (
            path_positions[node]
            or adjacency_bits[node] != expected_bits[depth]
            or labels[node] != plan[depth, 0]
        ):
            continue
        is_match = True
        for earlier in range(depth):
            is_match &= not plan[depth, 2 + size + earlier] or path[earlier] < node
        if is_match and labeled:
            step_budget -= starts[node + 1] - starts[node]
            for arc in range(starts[node], starts[node + 1]):
                position = path_positions[neighbors[arc]]
                is_match &= not position or plan[depth, 1 + position] == 1 + edge_labels[arc]
        if not is_match:
            continue
        path[depth] = node
        if depth + 1 == size:
            members = ensure_capacity(members, used + size)
            for index in range(size):
                members[used + index] = path[index]
            used += size
        else:
            path_positions[node] = depth + 1
            step_budget -= starts[node + 1] - starts[node]
            for other in neighbors[starts[node] : starts[node + 1]]:
                adjacency_bits[other] ^= 1 << depth
            depth += 1
            cursor[depth] = starts[path[plan[depth, 1]]]
    return used <= limit, members[:used]


def compute_owners(starts: Ints) -> Ints:
    owners = zeros(starts[-1])
    for owner in range(len(starts) - 1):
        for index in range(starts[owner], starts[owner + 1]):
            owners[index] = owner
    return owners


def find_overlapping_pairs(
    starts: Ints,
    members: Ints,
    other_starts: Ints,
    other_members: Ints,
    nodes: int,
    min_size: int,
    step_budget: int,
    limit: int,
) -> tuple[bool, Ints, Ints]:
    """The pairs of sets that share `min_size` vertices or more; if that is zero, all those of one set."""
    bounds, positions = group_by_key(other_members, nodes)
    for node in members:
        step_budget -= bounds[node + 1] - bounds[node]
    lefts, rights, count = zeros(64), zeros(64), 0
    if step_budget < 0:
        return False, lefts, rights
    owners, shared, candidates = (
        compute_owners(other_starts),
        zeros(len(other_starts)),
        zeros(len(other_starts)),
    )
    for left in range(len(starts) - 1):
        candidate_count = 0
        for node in members[starts[left] : starts[left + 1]]:
            for position in positions[bounds[node] : bounds[node + 1]]:
                if not shared[owners[position]]:
                    candidates[candidate_count] = owners[position]
                    candidate_count += 1
                shared[owners[position]] += 1
        lefts, rights = (
            ensure_capacity(lefts, count + candidate_count),
            ensure_capacity(rights, count + candidate_count),
        )
        for right in candidates[:candidate_count]:
            smaller = min(starts[left + 1] - starts[left], other_starts[right + 1] - other_starts[right])
            if shared[right] >= (min_size or smaller):
                lefts[count], rights[count] = left, right
                count += 1
            shared[right] = 0
        if count > limit:
            return False, lefts, rights
    return True, lefts[:count], rights[:count]


def compute_intersections(
    starts: Ints,
    members: Ints,
    other_starts: Ints,
    other_members: Ints,
    lefts: Ints,
    rights: Ints,
    nodes: int,
) -> tuple[Ints, Ints, Ints]:
    """The size of each pair's overlap, and the position of each of its vertices in either set.

    `lefts` is sorted. As in the search, only shared vertices are visited, however large a set is.
    """
    bounds, positions = group_by_key(other_members, nodes)
    owners, latest = (
        compute_owners(other_starts),
        zeros(len(other_starts)),
    )  # one more than a set's latest pair
    sizes, cursors, in_left, in_right = zeros(len(lefts)), zeros(0), zeros(0), zeros(0)
    for filling in (False, True):
        last = 0
        while last < len(lefts):
            first, left = last, lefts[last]
            while last < len(lefts) and lefts[last] == left:
                latest[rights[last]] = last + 1
                last += 1
            for index in range(starts[left], starts[left + 1]):
                for position in positions[bounds[members[index]] : bounds[members[index] + 1]]:
                    pair = latest[owners[position]] - 1
                    if first <= pair < last and filling:
                        in_left[cursors[pair]] = index - starts[left]
                        in_right[cursors[pair]] = position - other_starts[owners[position]]
                        cursors[pair] += 1
                    elif first <= pair < last:
                        sizes[pair] += 1
        if not filling:
            cursors = compute_starts(sizes, 1)
            in_left, in_right = zeros(cursors[-1]), zeros(cursors[-1])
    return sizes, in_left, in_right


def fill_column(
    column: Ints, sizes: Ints, labels: Ints, counts: Ints, firsts: Ints, widths: Ints, positions: Ints
) -> None:
    """One column of a link: for each domain and slot, the tuple at each assignment of vertices to its labels.

    A domain's tuples start at row `firsts`, in a set of `widths` vertices where its own have `positions`.
    """
    row = base = 0
    digits = zeros(8)
    for domain in range(len(sizes)):
        size = sizes[domain]
        for slot in range(len(counts)):
            for _ in range(size ** counts[slot]):
                offset = 0
                for axis in range(labels.shape[1]):
                    offset = offset * widths[domain] + positions[base + digits[labels[slot, axis]]]
                column[row] = firsts[domain] + offset
                row += 1
                for label in range(counts[slot] - 1, -1, -1):
                    digits[label] += 1
                    if digits[label] < size:
                        break
                    digits[label] = 0
        base += size


def compute_checksums(tails: Ints, heads: Ints, edges: Ints, tail_counts: Ints, head_counts: Ints) -> Ints:
    """A hash of each graph's list of edges, in the graph's local indices."""
    hashes = zeros(len(edges))
    edge = tail_start = head_start = 0
    for graph in range(len(edges)):
        for _ in range(edges[graph]):
            for end in (tails[edge] - tail_start, heads[edge] - head_start):
                hashes[graph] = (hashes[graph] * 1_000_003 + end + 1) % CHECKSUM_MODULUS
            edge += 1
        tail_start += tail_counts[graph]
        head_start += head_counts[graph]
    return hashes


def find_record_starts(records: Ints, signature: int, header: int) -> tuple[bool, Ints]:
    """Where each record starts. Its first entries are the signature and its length."""
    starts, count, index = zeros(64), 0, 0
    while index < len(records):
        if index + header > len(records) or records[index] != signature or records[index + 1] < header:
            return False, starts
        starts = ensure_capacity(starts, count + 1)
        starts[count] = index
        count, index = count + 1, index + records[index + 1]
    return index == len(records), starts[:count]


def concatenate_sections(records: Ints, starts: Ints, lengths: Ints, counts: Ints) -> Ints:
    """One section of each record. Each graph's entries are offset by the `counts` of the graphs before it."""
    values, used, offset = zeros(compute_starts(lengths, 1)[-1]), 0, 0
    for graph in range(len(starts)):
        for index in range(starts[graph], starts[graph] + lengths[graph]):
            values[used] = records[index] + offset
            used += 1
        offset += counts[graph]
    return values
