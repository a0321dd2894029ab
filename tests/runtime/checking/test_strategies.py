"""The public strategies draw elements of the right group, and act with them."""

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

import commutant
from commutant import strategies
from tests.runtime.checking.specs import NESTED, SET, WREATH, create_linear_spec, create_signature_spec

DEEP = create_signature_spec({**WREATH, "k": {"within": "m"}}, "nmk", "n")


def create_index_tensor(layout, axes):
    return torch.arange(torch.Size(layout.shape(axes)).numel()).reshape(layout.shape(axes))


@settings(max_examples=20)
@given(
    strategies.cases(create_linear_spec(WREATH, "nm", "nmn"), padded=True, lengths={"n": (1, 4), "m": (0, 4)})
)
def test_user_written_equivariance_test(case):
    model = commutant.compile(create_linear_spec(WREATH, "nm", "nmn"), backend="torch").double()
    y = model(**case.inputs, sizes=case.sizes)
    torch.testing.assert_close(model(**case.moved_inputs, sizes=case.moved_sizes), case.move_output(y))


@settings(max_examples=30)
@given(
    strategies.layouts(DEEP, padded=True, lengths=dict.fromkeys("nmk", (0, 3))).flatmap(strategies.elements)
)
def test_an_element_permutes_valid_entries_among_themselves(element):
    layout, axes = element.layout, ("n", "m", "k")
    entries = create_index_tensor(layout, axes)
    assert torch.equal(element.act(entries, axes).flatten(1).sort().values, entries.flatten(1))
    assert torch.equal(element.act(layout.mask(axes), axes), element.moved_layout.mask(axes))


def test_inner_sets_are_permuted_independently():
    def permutes_rows_differently(element):
        columns = element.act(create_index_tensor(element.layout, "nm") % 2, "nm")
        return not torch.equal(columns[0, 0], columns[0, 1])

    element = find(
        strategies.layouts(NESTED, lengths={"n": 2, "m": 2}).flatmap(strategies.elements),
        permutes_rows_differently,
    )
    assert list(element.moves) == ["m"]


def test_generator_words_cover_exactly_the_dihedral_group():
    seen = set()

    @settings(max_examples=100)
    @given(
        strategies.layouts(create_signature_spec({"p": {"dihedral": 4}}, "p", "p")).flatmap(
            strategies.elements
        )
    )
    def collect_permutations(element):
        seen.update(map(tuple, element.act(create_index_tensor(element.layout, "p") % 4, "p").tolist()))

    collect_permutations()
    assert seen == {
        tuple((start + direction * i) % 4 for i in range(4)) for start in range(4) for direction in (1, -1)
    }


@settings(max_examples=10)
@given(st.data())
def test_inputs_have_the_type_and_dtype(data):
    case = data.draw(strategies.cases("ign", lengths={"n": 5}, dtype=torch.float32))
    assert case.inputs["x"].shape[1:] == (5, 5, 8)
    assert (case.inputs["x"].dtype, case.sizes) == (torch.float32, None)


def test_an_unknown_padded_axis_is_named():
    with pytest.raises(ValueError, match="padded names 'r'"):
        strategies.layouts(SET, padded=["r"])
