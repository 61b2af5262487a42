"""What `--choices` takes."""

import pytest

from fireside.cli.inputs.grammar import read_choices
from fireside.runtime.core.errors import InvalidRequest


@pytest.mark.parametrize("written", ['"1,000", ham', '["1,000", "ham"]', "a.json", "a.txt"])
def test_choices_are_the_same_however_they_are_written(written, tmp_path):
    (tmp_path / "a.json").write_text('[\n  "1,000",\n  "ham"\n]\n')
    (tmp_path / "a.txt").write_text("1,000\n\nham\n")
    assert read_choices(written, tmp_path) == ["1,000", "ham"]


def test_a_table_is_no_list_of_choices(tmp_path):
    (tmp_path / "a.csv").write_text("label,meaning\nspam,Bad\nham,Good\n")
    with pytest.raises(InvalidRequest, match="is a table"):
        read_choices("a.csv", tmp_path)
