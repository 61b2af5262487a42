"""`{column}` in a prompt."""

import pytest

from fireside.cli.inputs.pattern import RowPattern
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest


@pytest.fixture
def fill(tmp_path):
    (tmp_path / "in").write_text('{"First name": "Zoë {n}", "n": [1], "Prix (€)": null}')

    def filled(prompt):
        rows = Rows(tmp_path / "in", Dialect(), "prompt", [])
        return RowPattern(prompt, rows).render(next(iter(rows)))

    return filled


def test_names_match_in_any_case_and_a_cell_stays_text(fill):
    assert fill("{first NAME}|${n}|{Prix (€)}|{{n}}") == "Zoë {n}|$[1]||{n}"
    assert fill('{"a": {"b": {n}}}') == '{"a": {"b": [1]}}'


@pytest.mark.parametrize(
    "other", ['{"age": 3}', "{}", "{0}", "${HOME}", r"\frac{a}{b}", "f() { x; }", "{a, b}", "}{"]
)
def test_other_braces_are_text(fill, other):
    assert fill(other) == other
    assert fill("{n} " + other) == "[1] " + other


def test_a_wrong_name_is_refused_with_the_right_ones(fill):
    beside = ["{n}{city}", r"{n}\n{city}", "{n}请翻译{city}", "{n.name}", "{n[0]}", "{Cost (net)}"]
    for prompt in "{city}", "{n} {city}", "{first_name}", "{Prix(€)}", *beside:
        with pytest.raises(InvalidRequest, match=r"it has {First name}, {n}, {Prix \(€\)}"):
            fill(prompt)
    assert fill("Say {{city}}") == "Say {city}"


def test_names_that_differ_only_in_case_pick_exactly(fill, tmp_path):
    (tmp_path / "in").write_text('{"ab": 1, "AB": 2}')
    assert fill("{ab} {AB}") == "1 2"
    with pytest.raises(InvalidRequest, match=r"{Ab} may be any of {ab}, {AB}"):
        fill("{Ab}")
    (tmp_path / "in").write_text('{"n": 1}\n{"N": 2}')
    with pytest.raises(InvalidRequest, match='the row has no "N"'):
        fill("{N}")
