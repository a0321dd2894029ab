"""Random mutations of spec data and random corruption of file contents."""

import copy
import datetime
from functools import cache

from commutant_compiler.layers import KINDS
from commutant_compiler.spec.builtin import list_builtin_specs
from commutant_compiler.spec.document import read_document

EDGE_VALUES = (
    *(None, True, False, -1, 0, 1, 2, 3, 7, 64, 10_000, 2**20, 2**31, 2**63, 10**30, 10**400),
    *(0.0, -0.5, 1.5, 1e-320, 1e308, float("nan"), float("inf"), datetime.date(2020, 1, 1), b"x"),
    *(
        "",
        " ",
        "n",
        "r",
        "x",
        "edges",
        "graphs",
        "batch",
        "input",
        "é",
        "a.b",
        "\0",
        "\ud800",
        "{0}",
        "n" * 999,
    ),
    *([], [[]], [0], [None], [3, 2], ["n"] * 7, {}, {1: 2}, {None: None}, {"x": None}),
)
SNIPPETS = (
    *(b"\t", b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\n", b"\n---\n", b"\xc2\xa0", b"\xe2\x80\xa8", b"  "),
    *(b"[", b"]", b"{", b"}", b":", b": ", b"- ", b",", b"'", b'"', b"#", b"? ", b"|", b"%", b"<<: ", b"="),
    *(b"&a ", b"*a ", b"!!set ", b"!!binary ", b"!!omap ", b"!!python/name:os.getcwd ", b"!x ", b"9" * 5000),
)


def iter_entries(data):
    """Yield (container, key) for every nested list or dict entry of `data`."""
    for key in range(len(data)) if isinstance(data, list) else data:
        yield data, key
        if isinstance(data[key], list | dict):
            yield from iter_entries(data[key])


@cache
def read_builtin_spec(name):
    return read_document(name)[0]


@cache
def _collect_values_by_key():
    values_by_key = {}
    for container, key in (
        entry for name in list_builtin_specs() for entry in iter_entries(read_builtin_spec(name))
    ):
        values_by_key.setdefault(key if isinstance(container, dict) else None, []).append(container[key])
    return values_by_key


def mutate_data(random, original):
    """A copy with one or two changes. Many are plausible, so that they pass the first validation stages."""
    data = copy.deepcopy(original)
    for _ in range(random.choice([1, 1, 2])):
        entries = list(iter_entries(data))
        container, key = random.choice(entries)
        same_type_values = [h[k] for h, k in entries if type(h[k]) is type(container[key])]
        same_key_values = _collect_values_by_key().get(
            key if isinstance(container, dict) else None, same_type_values
        )
        value = copy.deepcopy(random.choice(random.choice([EDGE_VALUES, same_type_values, same_key_values])))
        match random.choice(["replace", "replace", "replace", "delete", "insert", "insert", "rename"]):
            case "delete":
                del container[key]
            case "insert" if isinstance(container, list):
                container.insert(key, value)
            case "insert" if key in KINDS and KINDS[key].list_keys():
                option = random.choice(KINDS[key].list_keys())
                value = copy.deepcopy(
                    random.choice(
                        random.choice([EDGE_VALUES, _collect_values_by_key().get(option, EDGE_VALUES)])
                    )
                )
                container[key] = (container[key] if isinstance(container[key], dict) else {}) | {
                    option: value
                }
            case "rename" if isinstance(container, dict):
                names = (
                    list(KINDS)
                    if key in KINDS
                    else [edge_value for edge_value in EDGE_VALUES if not isinstance(edge_value, list | dict)]
                )
                container[random.choice(names)] = container.pop(key)
            case _:
                container[key] = value
    return data


def corrupt_bytes(random, content, max_offset):
    """Return `content` with one change at an offset below `max_offset`."""
    offset, length = random.randrange(max_offset), random.choice([1, 1, 2, 8, 40])
    before, after = content[:offset], content[offset + length :]
    return random.choice(
        [
            before,
            before + after,
            before + bytes(length) + after,
            before + bytes([content[offset] ^ 1 << random.randrange(8)]) + content[offset + 1 :],
            before + bytes([content[offset] ^ 1 << random.randrange(3)]) + content[offset + 1 :],
            before + random.choice(SNIPPETS) + content[offset:],
            before + random.choice(SNIPPETS) + content[offset:],
        ]
    )
