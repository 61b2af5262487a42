"""`fireside batch` on tables: their cells in prompts and in results."""

import csv
import io
import json

import pytest

from tests.conftest import fireside
from tests.support.documents import workbook
from tests.support.shell import shared_home

CUES = {
    "@a": ["Apple"],
    "@b": ["Berry"],
    "@sum": ["=SUM(A1)"],
    "@two": ['one\n"two"'],
    "@loop": ["again", "again"],
}
TABLE = 'name,review,note\nZoë,"@a, truly",@b\nBob,"Broke\n@two",\nCy,fine,@b\n'


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory, m={"script": ["Hel", "lo"], "cues": CUES}) as folder:
        yield folder


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(TABLE)
    return tmp_path / "t.csv"


def batch(*args, **options):
    return fireside("batch", "t/m", *args, **options)


def results(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def records(path, **options):
    return list(csv.reader(io.StringIO(path.read_bytes().decode(), newline=""), **options))


def test_a_record_is_one_row_though_it_spans_lines(table):
    table.write_text('name,review\nZoë,@a\nBob,"Broke\n@b"\nCy,fine\n')
    done = batch(table)
    assert [(row["id"], row["name"], row["answer"]) for row in results(done)] == [
        (1, "Zoë", "Apple"),
        (2, "Bob", "Berry"),
        (3, "Cy", "Hello"),
    ]
    assert (done.returncode, done.stderr) == (0, "")
    assert len(results(batch(table, "--format", "lines"))) == 5


def test_the_model_sees_only_the_cells_that_the_prompt_names(tmp_path):
    grid = records(tmp_path / "t.csv")
    (tmp_path / "t.xlsx").write_bytes(workbook(Data=[["Reviews"], [], *grid]))
    array = json.dumps([dict(zip(grid[0], row, strict=True)) for row in grid[1:]], indent=1)
    for file, piped in ("t.csv", ""), ("t.xlsx", ""), ("-", TABLE), ("-", array):
        done = batch(file, "-p", 'Judge {Review} as {"mood": 1}', input=piped)
        assert [row["answer"] for row in results(done)] == ["Apple", 'one\n"two"', "Hello"]


def test_a_wrong_name_stops_all_work_and_a_missing_key_one_row(tmp_path):
    done = batch("t.csv", "-p", "Judge {reviews}", "-o", "out.csv")
    assert done.returncode == 2 and "it has {name}, {review}, {note}" in done.stderr
    assert not (tmp_path / "out.csv").exists()
    (tmp_path / "in").write_text('{"x": 1}\n{"body": "@a"}\n{"body": ""}')
    missing, good, empty = results(batch("in", "-p", "{body}"))
    assert 'no "body"' in missing["error"] and "empty" in empty["error"]
    assert good["answer"] == "Apple"


def test_json_results_keep_the_rows_keys_and_add_the_parsed_answer():
    row = '{"prompt": "Who?", "Tags": [1], "answer": "mine"}'
    [result] = results(batch("--schema", "name, age int", input=row))
    assert (result["Tags"], result["input_answer"]) == ([1], "mine")
    assert result["parsed"] == json.loads(result["answer"]) == {"name": "Hello", "age": 7}


def test_csv_results_follow_the_users_columns_and_are_saved_as_the_input_was(table, tmp_path):
    table.write_text("name;bio\nZoë;Cook\nBob;\n", "cp1252")
    done = batch(table, "-p", "{bio}", "--schema", "name, age int", "-o", "out.csv")
    assert records(tmp_path / "out.csv", delimiter=";") == [
        ["\ufeffname", "bio", "name_2", "age", "error"],
        ["Zoë", "Cook", "Hello", "7", ""],
        ["Bob", "", "", "", "the cells that the prompt names are empty"],
    ]
    assert done.returncode == 1


def test_a_preset_holds_the_question_and_the_shape_of_its_answer(home, tmp_path):
    preset = "[presets.who]\nmodel = 't/m'\nprompt = 'Who is {name}?'\nschema = 'name, age int'\n"
    (home / "config.toml").write_text(f"threads = 1\n{preset}")
    assert [row["parsed"]["age"] for row in results(fireside("batch", "who", "t.csv"))] == [7] * 3


def test_a_whole_question_stays_whole_when_the_prompt_names_its_keys():
    with_language = '{"prompt": "@a", "lang": "French"}'
    assert results(batch("-", "-p", "In {lang}", input=with_language))[0]["answer"] == "Apple"
    with_system = '{"system": "@b", "prompt": "Hi"}'
    assert results(batch("-", "-p", "Q: {prompt}", input=with_system))[0]["answer"] == "Berry"


def test_the_options_settle_what_a_file_leaves_in_doubt(table):
    table.write_bytes('n\ttext\n1\t"Děkuji @a\n2\t@b 27"\n'.encode("cp1250"))
    done = batch(table)
    assert done.returncode == 2 and "--no-quotes" in done.stderr and not done.stdout
    done = batch(table, "--no-quotes", "--encoding", "windows-1250")
    assert [(row["text"], row["answer"]) for row in results(done)] == [
        ('"Děkuji @a', "Apple"),
        ('@b 27"', "Berry"),
    ]
    assert (done.returncode, done.stderr) == (0, "")
    assert "is not a text encoding" in batch(table, "--encoding", "klingon").stderr
