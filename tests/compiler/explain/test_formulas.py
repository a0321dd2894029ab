"""The printed formulas, evaluated entry by entry, are what the layer computes."""

import itertools
import json
import math
import re
from collections import defaultdict

import networkx as nx
import numpy as np
import pytest
import torch

import commutant
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json

LENGTHS = {"n": 3, "r": 2, "m": 2, "t": 4}
NESTED = {"n": "symmetric", "m": {"within": "n"}}
PATH = {"n": "symmetric", "t": {"automorphisms": {"edges": [[0, 1], [1, 2], [2, 3]]}}}
REFLECTIONS = [(0, 1, 2, 3), (3, 2, 1, 0)]
# The path's eigenvalues are simple.
PROJECTORS = [np.outer(v, v) for v in np.linalg.eigh(nx.laplacian_matrix(nx.path_graph(4)).toarray())[1].T]


def split_words(text):
    return re.findall(r"\w+", text)


def evaluate_formula(formula, x, in_axes, out_axes):
    """Each output entry is the sum of its terms, over the number of values that a mean's indices take."""
    formula, _, orbit = formula.partition(" for ")
    indices, _, points = orbit.partition("~")
    orbit = {tuple(images[int(point)] for point in split_words(points)) for images in REFLECTIONS}
    entries = {
        name: split_words(subscripts) for name, subscripts in re.findall(r"\b([xy])(?:\[(.*?)\])?", formula)
    }
    reductions = [
        (name, split_words(subscripts)) for name, subscripts in re.findall(r"(sum|mean)\((.*?):", formula)
    ]
    projectors = re.findall(r"P(\d)\[(\w),(\w)\]", formula)
    outputs, inputs = entries["y"], entries.get("x", [])
    assert {index for _, reduced in reductions for index in reduced} == set(inputs) - set(outputs)

    axis_of = dict(zip(outputs, out_axes, strict=True)) | dict(zip(inputs, in_axes, strict=False))
    y, seen = np.zeros([LENGTHS[axis] for axis in out_axes]), defaultdict(set)
    for values in itertools.product(*(range(LENGTHS[axis]) for axis in axis_of.values())):
        index_values = dict(zip(axis_of, values, strict=True))
        if tuple(index_values[index] for index in split_words(indices)) in orbit:
            target = tuple(index_values[index] for index in outputs)
            term = x[tuple(index_values[index] for index in inputs)] if "x" in entries else 1
            y[target] += term * math.prod(
                PROJECTORS[int(k)][index_values[i], index_values[j]] for k, i, j in projectors
            )
            seen[target].add(tuple(index_values[index] for index in dict(reductions).get("mean", [])))
    for target, means in seen.items():
        y[target] /= len(means)
    return y


@pytest.mark.parametrize(
    ("group", "in_axes", "out_axes", "options"),
    [
        ("S_n", "nn", "nn", {}),
        ("S_n", "nn", "nnn", {"reduce": "sum"}),
        ("S_n", "nn", "", {}),
        ("S_n x S_r", "nnr", "rnn", {}),
        (NESTED, "nm", "nmnm", {}),
        (PATH, "tnt", "nt", {}),
        (PATH, "nt", "n", {"reduce": "sum"}),
        (PATH, "nt", "tn", {"basis": "spectral"}),
        (PATH, "tt", "tt", {"basis": "spectral"}),
    ],
)
def test_formula_k_is_row_k_of_the_weight(group, in_axes, out_axes, options):
    layer = {"linear": {"axes": list(out_axes), **options}}
    spec = {"group": group, "inputs": {"x": {"axes": list(in_axes), "channels": 1}}, "layers": [layer]}
    model = commutant.compile(spec, backend="torch").double().requires_grad_(False)
    (layer_data,) = json.loads(to_json(explain_graph(model.graph, "spec")))["layers"]
    x = torch.randn([LENGTHS[axis] for axis in in_axes], dtype=torch.float64)
    weight, bias = model.parameters()
    for row, formula in zip([*weight, *bias], layer_data["basis"] + layer_data["bias"], strict=True):
        weight.zero_(), bias.zero_(), row.fill_(1)
        y = model(x[None, ..., None])[0, ..., 0]
        np.testing.assert_allclose(
            y, evaluate_formula(formula, x.numpy(), in_axes, out_axes), atol=1e-12, err_msg=formula
        )
