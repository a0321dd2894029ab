"""Graph files: graph6, GraphML, Matrix Market and edge lists."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from commutant_compiler.delimited import (
    WHITESPACE,
    DataError,
    Schema,
    get_format_suffix,
    is_integer,
    normalize_name,
    parse_table,
    read_text,
)
from commutant_compiler.errors import SpecError

if TYPE_CHECKING:
    import networkx as nx

MAX_FILE_BYTES = 2**26
MAX_NODES = 4096
EDGE_COLUMN_NAMES = (
    ("source", "target"),
    ("source", "destination"),
    ("src", "dst"),
    ("src", "dest"),
    ("from", "to"),
    ("node1", "node2"),
    ("node 1", "node 2"),
    ("u", "v"),
)
_NUMBER = r"[+-]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# The attribute dict that networkx writes after an edge, and a comment after a number.
_LINE_SUFFIX = re.compile(
    rf"[ \t]\{{.*\}}[ \t]*$|^((?:{_NUMBER}[ \t,;|]+){{2,3}})[#%](?!N/A).*", re.MULTILINE
)


def read_graph(path: Path, directed: bool, infer_nodes: bool) -> nx.Graph:
    """Read one graph. `directed` applies to edge lists and matrices, and `infer_nodes` to edge lists."""
    import networkx as nx

    suffix = get_format_suffix(path)
    try:
        _require_file(path)
        if suffix in (".graphml", ".xml"):
            return _read_graphml(path)
        text = read_text(path, MAX_FILE_BYTES)
        if suffix in (".g6", ".graph6"):
            graphs = _parse_graph6(path, text)
            if len(graphs) != 1:
                raise ValueError(f"it contains {len(graphs):,} graphs, not one")
            return graphs[0]
        if suffix == ".mtx" or re.match(r"\s*%+MatrixMarket", text, re.IGNORECASE):
            return _parse_matrix_market(text, directed)
        return _parse_edge_list(path, text, directed, infer_nodes)
    except (
        OSError,
        ValueError,
        OverflowError,
        LookupError,
        ElementTree.ParseError,
        nx.NetworkXError,
    ) as error:
        raise SpecError(
            f"cannot read the graph file {error if isinstance(error, DataError) else f'{path}: {error}'}",
            "Give one graph as graph6 (.g6), GraphML (.graphml), Matrix Market (.mtx), or UTF-8 text with "
            "two nodes on each line.",
        ) from None


def read_graphs(path: Path) -> list[nx.Graph]:
    """Read all the graphs of a graph6 file."""
    try:
        _require_file(path)
        return _parse_graph6(path, read_text(path, MAX_FILE_BYTES))
    except DataError as error:
        raise SpecError(
            f"cannot read the graph file {error}",
            "Give graph6 text with one graph on each line, as nauty's geng and networkx write it.",
        ) from None


def find_edge_columns(fields: list[str]) -> list[int] | None:
    """Return the indices of the source and the target, if `fields` is the header of an edge list."""
    names = list(map(normalize_name, fields))
    for source, target in EDGE_COLUMN_NAMES:
        for suffix in ("", " id"):
            if source + suffix in names and target + suffix in names:
                return [names.index(source + suffix), names.index(target + suffix)]
    return None


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise DataError(f"{path}: there is no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path}: its size exceeds the limit of {MAX_FILE_BYTES // 2**20} MiB")


def _read_graphml(path: Path) -> nx.Graph:
    import networkx as nx

    root = ElementTree.parse(path).getroot()
    if (graph_count := len(root.findall(".//{*}graph"))) != 1:
        raise ValueError(f"it contains {graph_count} <graph> elements, including nested ones; expected one")
    node_ids = [node.get("id") for node in root.iterfind(".//{*}node")]
    declared_ids = set(node_ids) - {None}
    if len(declared_ids) < len(node_ids):
        raise ValueError("every <node> needs a unique id")
    for edge in root.iterfind(".//{*}edge"):
        for end in ("source", "target"):
            if edge.get(end) not in declared_ids:
                raise ValueError(f"an <edge> has {end}={edge.get(end)!r}, which is not the id of a <node>")
        if directed := {"0": "false", "1": "true"}.get(edge.get("directed", "")):
            edge.set("directed", directed)
    _expand_graphml_defaults(root)
    graph = nx.parse_graphml(ElementTree.tostring(root, encoding="unicode"))
    # Ids are strings, so "1" and "01" are distinct nodes.
    if all(map(is_integer, graph)) and len(set(map(_parse_integer, graph))) == len(graph):
        return nx.relabel_nodes(graph, _parse_integer)
    return graph


def _expand_graphml_defaults(root: ElementTree.Element) -> None:
    """Replace each key's <default> with <data> in the elements that it applies to, which networkx omits."""
    for key in root.findall("{*}key"):
        if (default := key.find("{*}default")) is None:
            continue
        key.remove(default)
        key_id, data_tag = key.get("id", ""), default.tag.removesuffix("default") + "data"
        for tag in ("node", "edge"):
            if key.get("attr.name") == "color" and key.get("for", "all") in (tag, "all"):
                for element in root.findall(f".//{{*}}{tag}"):
                    if all(data.get("key") != key_id for data in element.iterfind(data_tag)):
                        ElementTree.SubElement(element, data_tag, key=key_id).text = default.text


def _parse_graph6(path: Path, text: str) -> list[nx.Graph]:
    import networkx as nx

    graphs = []
    for line_number, line in enumerate(text.split("\n"), start=1):
        if not (code := line.strip().removeprefix(">>graph6<<")):
            continue
        if not re.fullmatch(r"[?-~]+", code):
            raise DataError(f"{path}, line {line_number}: it has characters that graph6 does not use")
        try:
            graphs.append(nx.from_graph6_bytes(code.encode()))
        except IndexError:
            raise DataError(f"{path}, line {line_number}: {code!r} ends within the node count") from None
        except nx.NetworkXError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from None
    return graphs


def _parse_matrix_market(text: str, directed: bool) -> nx.Graph:
    """Row i of the adjacency matrix is node i - 1, and each non-zero entry is an edge."""
    import networkx as nx
    from scipy.io import mminfo, mmread

    content = (text.strip() + "\n").encode()
    row_count, column_count, entry_count, *_ = mminfo(io.BytesIO(content))
    if row_count != column_count or not 0 < row_count <= MAX_NODES or entry_count > row_count**2:
        raise ValueError(
            f"expected a square adjacency matrix with 1 to {MAX_NODES:,} rows, but it is {row_count:,} by "
            f"{column_count:,} with {entry_count:,} entries"
        )
    sources, targets = mmread(io.BytesIO(content), spmatrix=False).nonzero()
    graph = nx.empty_graph(row_count, nx.DiGraph if directed else nx.Graph)
    graph.add_edges_from(zip(sources.tolist(), targets.tolist(), strict=True))
    return graph


def _parse_edge_list(path: Path, text: str, directed: bool, infer_nodes: bool) -> nx.Graph:
    import networkx as nx

    header_words = {name for names in EDGE_COLUMN_NAMES for name in names if len(name) > 1}
    schema = Schema(
        EDGE_COLUMN_NAMES[0], find_edge_columns, header_words=header_words, comments=True, numeric_rows=True
    )
    table = parse_table(path, _LINE_SUFFIX.sub(r"\1", text), schema)
    edges: dict[int, list[str]] = {}
    for line_number, row in table.rows.items():
        ends = [row[index] for index in table.column_indices if index < len(row) and row[index]]
        other_fields = [] if table.header else list(filter(None, row[2:]))
        weights = re.split(r"(?:^|\s)[#%]", " ".join(other_fields))[0].split()
        if len(ends) != 2 or len(weights) > 1 or not all(re.fullmatch(_NUMBER, field) for field in weights):
            raise DataError(
                f"{path}, line {line_number}: expected two nodes and an optional weight, but found "
                f"{table.delimiter.join(row)[:80]!r}. If there are other columns, add a header that names "
                "source and target"
            )
        edges[line_number] = ends
    if not edges:
        raise ValueError("it has no edges")
    _check_node_names(
        path, text, edges, is_delimiter_certain=bool(table.header) or table.delimiter == WHITESPACE
    )

    numbered_lines = [line_number for line_number, ends in edges.items() if all(map(is_integer, ends))]
    if numbered_lines and (named_lines := edges.keys() - numbered_lines):
        raise ValueError(
            f"line {min(named_lines)} has named nodes, but line {numbered_lines[0]} has numbered ones"
        )
    pairs: list[Any] = [
        tuple(map(_parse_integer, ends) if numbered_lines else ends) for ends in edges.values()
    ]
    graph = nx.from_edgelist(pairs, nx.DiGraph if directed else nx.Graph)
    if numbered_lines and infer_nodes and (min(graph) not in (0, 1) or max(graph) - min(graph) >= len(graph)):
        raise ValueError("its node numbers have gaps, so set 'nodes' to their count or to a list of them")
    return graph


def _check_node_names(path: Path, text: str, edges: dict[int, list[str]], is_delimiter_certain: bool) -> None:
    """Reject a node name that could also be parsed as a comment or as several numbers."""
    comments = re.findall(r"^[ \t]*([#%].*)", text, re.MULTILINE)
    for line_number, ends in edges.items():
        for name in ends:
            if name[0] in "#%" and any(comment.startswith(name) for comment in comments):
                raise DataError(
                    f"{path}, line {line_number}: the node {name!r} also starts a line, as a comment does; "
                    "put it in double quotes"
                )
            if not is_delimiter_certain and re.search(r"\s[#%](\s|$)|^[\d.]+(\s+[\d.]+)+$", name):
                raise DataError(
                    f"{path}, line {line_number}: {name!r} may be one node or several fields. Put comments "
                    "on lines of their own, use one delimiter, or add a header that names source and target"
                )


def _parse_integer(text: str) -> int:
    return int(text) if text.isdecimal() else int(float(text))
