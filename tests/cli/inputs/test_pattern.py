"""`{column}` in a prompt."""

import pytest

from fireside.cli.inputs.pattern import RowPattern
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest


@pytest.fixture
def fill(tmp_path):
    (tmp_path / "in").write_text('{"First name": "Zoë {n}", "n": [1], "Prix (€)": null}')

    def filled(prompt, stand_alone=False):
        rows = Rows(tmp_path / "in", Dialect(), "prompt", [])
        return RowPattern(prompt, rows, stand_alone).filled(next(iter(rows)))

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
    near = [("{first_name}", True), ("{Prix(€)}", False)]
    for prompt, stand_alone in [("{city}", False), ("{n} {city}", True), *near]:
        with pytest.raises(InvalidRequest, match=r"it has {First name}, {n}, {Prix \(€\)}"):
            fill(prompt, stand_alone)


def test_a_prompt_after_whole_questions_is_sent_as_it_was_typed(fill, capsys):
    assert fill("Say {city} or {{land}}", stand_alone=True) == "Say {city} or {{land}}"
    assert "{city} is left as it is" in capsys.readouterr().err
