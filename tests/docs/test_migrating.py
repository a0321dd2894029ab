"""Weights that are converted as docs/migrating.md shows give the original libraries' results."""

import contextlib
import itertools
import re

import pytest
import torch

import commutant
from commutant.subgraphs import FindSubgraphs
from commutant_compiler.explain.formulas import iter_weight_formulas
from commutant_compiler.explain.text_form import format_formula
from tests.docs.block_runner import BlockRunner, use_torch_backend
from tests.docs.pages import DOCS, read_page

PAGE, N = DOCS / "migrating.md", 5
# Each library's maps in its own order, as input>output subscripts. Input-only indices are averaged.
LIBRARY_MAPS = {
    (
        "IGN",
        2,
        2,
    ): "ii>ii kk>ii ik>ii ki>ii kl>ii ki>ij ik>ij kj>ij jk>ij ij>ij ji>ij ii>ij jj>ij kk>ij kl>ij",
    ("IGN", 2, 1): "ii>i kk>i ik>i ki>i kl>i",
    ("IGN", 1, 2): "i>ii k>ii j>ij i>ij k>ij",
    ("IGN", 1, 1): "i>i k>i",
    (
        "PELICAN",
        2,
        2,
    ): "ij>ij ji>ij ii>ii jj>ij ii>ij ki>ii kj>ij ki>ij ik>ii jk>ij ik>ij kk>ij kk>ii kl>ij kl>ii",
    ("PELICAN", 2, 1): "ii>i ik>i ki>i kk>i kl>i",
    ("PELICAN", 2, 0): "kl> kk>",
    ("PELICAN", 1, 2): "i>ii j>ij i>ij k>ii k>ij",
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The globals that the page's blocks define."""
    with contextlib.chdir(tmp_path_factory.mktemp("page")), use_torch_backend():
        torch.manual_seed(0)
        yield BlockRunner().run_page(PAGE)


def find_table_rows(pattern):
    return [re.split(r" ?\| ?", line)[1:-1] for line in re.findall(pattern, read_page(PAGE), re.MULTILINE)]


def get_map_order(page, library, in_order, out_order):
    if (in_order, out_order) == (2, 2):
        return page[library]
    (row,) = find_table_rows(rf"^\| {in_order} to {out_order} \|.*")
    return [int(number) for number in row[1 + (library == "PELICAN")].split(",")]


def apply_map(subscripts, x):
    input_indices, output_indices = subscripts.split(">")
    letters = sorted({*input_indices, *output_indices})
    y = x.new_zeros(*[N] * len(output_indices), x.shape[-1])
    for indices in itertools.product(range(N), repeat=len(letters)):
        index_of = dict(zip(letters, indices, strict=True))
        y[tuple(map(index_of.get, output_indices))] += x[tuple(map(index_of.get, input_indices))]
    return y / N ** len({*input_indices} - {*output_indices})


def test_table_matches_basis_and_code(page):
    numbers, formulas, *columns = zip(*find_table_rows(r"^\| \d+ \| `y.*"), strict=True)
    expected_formulas = iter_weight_formulas(page["layer"].graph.nodes[0].basis, "mean")
    assert [(str(k), f"`{format_formula(formula)}`") for k, formula in enumerate(expected_formulas)] == [
        *zip(numbers, formulas, strict=True)
    ]
    assert [list(map(int, entries)) for entries in columns] == [
        page["IGN"],
        page["PELICAN"],
        page["PELICAN_LITE"],
    ]


@pytest.mark.parametrize(("library", "in_order", "out_order"), LIBRARY_MAPS)
def test_dense_weights_convert(page, library, in_order, out_order):
    torch.manual_seed(0)
    maps = LIBRARY_MAPS[library, in_order, out_order].split()
    x, coefficients = torch.randn(*[N] * in_order, 2), torch.randn(2, 3, len(maps))
    diagonal, everywhere = torch.randn(2, 3)
    expected = sum(apply_map(name, x) @ coefficients[..., k] for k, name in enumerate(maps)) + everywhere
    biases = [everywhere]
    if out_order == 2:
        expected, biases = expected + torch.eye(N)[..., None] * diagonal, [diagonal, everywhere]

    layer = commutant.Linear("S_n", in_order, out_order, 2, 3, backend="torch")
    page["copy_weights"](layer, coefficients, get_map_order(page, library, in_order, out_order), *biases)
    torch.testing.assert_close(layer(x[None])[0], expected)


def test_converted_layer_matches_pelican_lite(page):
    layers, utils = pytest.importorskip("pelican.layers"), pytest.importorskip("pelican.utils")
    torch.manual_seed(0)
    original, x = layers.Aggregator2to2(2, 3), torch.randn(2, N, N, 2)
    edges, graphs = utils.get_edge_index_from_shape((2, N, 2), x.device, remove_self_loops=False)
    converted = page["convert_pelican_lite"](original.coeffs, N)
    torch.testing.assert_close(converted(x).flatten(0, 2), original(x.flatten(0, 2), edges, graphs, G=2))


def test_ptens_gather_converts(page):
    data = pytest.importorskip("torch_geometric.data")
    torch.manual_seed(0)
    strip = torch.tensor([[0, 1, 2, 3, 0, 1, 2], [1, 2, 3, 4, 2, 3, 4]])
    model, graph = page["gather"], data.Data(torch.randn(5, 8), strip)
    y = model(graph)
    triangles = [list(map(int, nodes)) for nodes in FindSubgraphs(model).domains(graph, "triangles")]
    assert len(triangles) == 3

    sources, stacked = y["start"].view(3, 3, 8), torch.zeros(3, 3, 2, 8)
    for (source, sent), (target, received) in itertools.product(enumerate(triangles), repeat=2):
        shared = [node for node in sent if node in received]
        values, positions = sources[source, [*map(sent.index, shared)]], [*map(received.index, shared)]
        stacked[target, positions] += torch.stack([values.sum(0).expand_as(values), values], dim=1)
    torch.testing.assert_close(y["gathered"], page["dense"](stacked.view(9, 16)))
