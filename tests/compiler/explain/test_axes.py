"""The sizes in which the costs of subgraphs are given."""

import pytest
import torch

from commutant.subgraphs.tables import FamilyTables, get_subgraphs
from commutant_compiler.explain.axes import compute_table_lengths, select_displayed_axes
from commutant_compiler.explain.costs import compute_model_cost
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.types.groups import Group
from tests.builtin_specs import create_example_arguments, create_seeded_model


@pytest.mark.parametrize("name", ["ptensor2", "schurnet"])
def test_costs_need_only_the_axes_that_are_shown_and_equal_those_of_the_tables(name):
    model = create_seeded_model(name, "torch")
    graph, displayed = model.graph, select_displayed_axes(model.graph.group)
    call, tables = model._plan.sparse.prepare(model, (), create_example_arguments(model, 8), None)
    extents = dict(call.extents)
    subgraphs = get_subgraphs(graph.group, call.indices, extents, tables)
    FamilyTables(Group(tuple(displayed.items())), subgraphs).add_to(extents, {}, torch.device("cpu"))
    hidden = compute_table_lengths(graph.group)
    assert hidden.keys().isdisjoint(displayed) and sum(extents[axis] > 0 for axis in hidden) > 3
    sizes = {axis: extents[axis] for axis in ("batch", *displayed)}
    assert explain_graph(graph, name, sizes).cost == compute_model_cost(graph).at(call.extents)
