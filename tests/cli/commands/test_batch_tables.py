"""`fireside batch` on tables: their cells in prompts, CSV results, and going on after a stop."""

import csv
import io
import json
import time

import pytest

from tests.conftest import fireside
from tests.support.documents import workbook
from tests.support.shell import shared_home, start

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


def test_no_cell_becomes_a_formula(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@sum", " =1", "a;=1", "-2.5"]
    rows = "\n".join(json.dumps({"prompt": "@sum", "=x": cell}) for cell in cells)
    batch("-o", "out.csv", input=rows)
    header, *written = records(tmp_path / "out.csv")
    assert header == ["prompt", "'=x", "answer", "error"]
    assert [row[1] for row in written] == [*(f"'{cell}" for cell in cells[:5]), *cells[5:]]
    assert {row[2] for row in written} == {"'=SUM(A1)"}
    assert ',"a;=1",' in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_table_results_go_on_from_wherever_they_were_cut(tmp_path, name):
    args, out = ("t.csv", "-p", "{review}", "-o", name), tmp_path / name
    batch(*args)
    whole = out.read_bytes().replace(b"Apple", b"Kept")
    for mark in b"Broke\n", b"one\n", b"Hel":
        out.write_bytes(whole[: whole.index(mark) + len(mark)])
        assert batch(*args, "--skip-done").returncode == 0
        assert out.read_bytes() == whole
    out.write_bytes(whole[:7])
    batch(*args, "--skip-done")
    assert out.read_bytes() == whole.replace(b"Kept", b"Apple")


def test_a_cut_reply_is_marked_in_a_table_and_is_no_failure(tmp_path):
    for _ in range(2):
        done = batch("-n", 2, "-o", "out.csv", "--skip-done", input="@loop")
        assert done.returncode == 0 and "1 of 1 replies were cut short" in done.stderr
    assert records(tmp_path / "out.csv")[1:] == [
        ["'@loop", "againagain", "the reply was cut short"]
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_answers_to_another_question_do_not_pass_for_done(table, tmp_path, name):
    asked = ["-p", "{review}", "--choices", "Apple,Berry", "-t", "0"]
    batch(table, *asked, "-o", name)
    before = (tmp_path / name).read_bytes()
    done = batch(table, "-p", "{note}", "--choices", "a,b", "-s", "Hi", "-o", name, "--skip-done")
    assert done.returncode == 2
    assert (
        "the prompt (-p) is different, --choices is different, --temperature is missing,"
        " the system prompt is new" in done.stderr
    )
    assert batch(table, *asked, "-o", name, "--skip-done", "--threads", 1).returncode == 0
    table.write_text(TABLE.replace("fine", "changed"))
    assert "result 3 in" in batch(table, *asked, "-o", name, "--skip-done").stderr
    assert (tmp_path / name).read_bytes() == before
    assert "review" not in (tmp_path / f".{name}.fireside").read_text()


def test_two_batches_never_write_to_one_file(tmp_path):
    out = tmp_path / "out.jsonl"
    with start("batch", "t/m", "-o", out) as first:
        first.stdin.write("@a\n")
        first.stdin.flush()
        while first.poll() is None and not (out.exists() and out.read_text()):
            time.sleep(0.02)
        second = batch("-o", out, input="@b")
    assert second.returncode == 2 and "another batch is writing" in second.stderr
    assert json.loads(out.read_text())["answer"] == "Apple"


def test_a_table_of_the_users_own_is_not_taken_for_results(tmp_path):
    (tmp_path / "out.csv").write_text("my,data\n1,2")
    done = batch("t.csv", "-o", "out.csv", "--skip-done")
    assert done.returncode == 2 and "other columns" in done.stderr
    assert (tmp_path / "out.csv").read_text() == "my,data\n1,2"


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_results_of_version_0_1_go_on(tmp_path, name):
    rows = '{"ID": "k", "Prompt": "@a", "label": 1}\n{"x": 1}\n{"prompt": "@b"}'
    earlier = (
        '{"id":"k","prompt":"@a","answer":"Kept","thinking":"","finish_reason":"stop","usage":'
        '{"prompt_tokens":9,"cached_tokens":0,"completion_tokens":2,"thinking_tokens":0}}\n'
        '{"id":2,"error":"a JSON row needs exactly one of \\"prompt\\" or \\"messages\\""}\n'
    )
    (tmp_path / name).write_text(earlier)
    done = batch("-o", name, "--skip-done", input=rows)
    assert "2 rows are done already" in done.stderr and "1 of 3 rows failed" in done.stderr
    assert json.loads((tmp_path / name).read_text().removeprefix(earlier))["answer"] == "Berry"


def test_a_preset_holds_the_question_and_the_shape_of_its_answer(home, tmp_path):
    preset = "[presets.who]\nmodel = 't/m'\nprompt = 'Who is {name}?'\nschema = 'name, age int'\n"
    (home / "config.toml").write_text(f"threads = 1\n{preset}")
    assert [row["parsed"]["age"] for row in results(fireside("batch", "who", "t.csv"))] == [7] * 3


def test_the_rows_may_follow_the_files_that_are_included(tmp_path):
    for name, text in ("a.md", "x"), ("b.md", "@b"), ("rows", "one\ntwo"):
        (tmp_path / name).write_text(text)
    for args in ["-f", "b.md", "rows"], ["-f", "a.md", "b.md", "rows"], ["-", "-f", "a.md", "b.md"]:
        assert [row["answer"] for row in results(batch(*args, input="1\n2"))] == ["Berry"] * 2


def test_a_whole_question_stays_whole_when_the_prompt_names_its_keys():
    asked = '{"prompt": "@a", "lang": "French"}'
    assert results(batch("-", "-p", "In {lang}", input=asked))[0]["answer"] == "Apple"
    told = '{"system": "@b", "prompt": "Hi"}'
    assert results(batch("-", "-p", "Q: {prompt}", input=told))[0]["answer"] == "Berry"


def test_a_choice_s_probability_is_a_key_and_a_column_of_its_own(table, tmp_path):
    table.write_text("note,probability\n@b,high\n")
    asked = [table, "-p", "{note}", "--choices", "Apple,Berry"]
    [result] = results(batch(*asked))
    assert (result["probability"], result["input_probability"]) == (1, "high")
    assert results(batch(table, "-p", "{note}"))[0]["probability"] == "high"
    table.write_text("note\n@b\n")
    batch(*asked, "-o", "out.csv")
    assert records(tmp_path / "out.csv") == [
        ["note", "answer", "probability", "error"],
        ["'@b", "Berry", "1.0", ""],
    ]


def test_choices_that_version_0_2_began_go_on_in_its_columns(table, tmp_path):
    table.write_text("note\n@a\n@b\n")
    (tmp_path / "out.csv").write_bytes(b"note,answer,error\r\n'@a,Apple,\r\n")
    settings = {
        "version": 1,
        "digests": {
            "the model": "dac53c9813f5ee51",
            "the prompt (-p)": "c889676c3a0ec692",
            "--choices": "b038b9ac1e017eac",
        },
    }
    (tmp_path / ".out.csv.fireside").write_text(json.dumps(settings))
    done = batch(table, "-p", "{note}", "--choices", "Apple,Berry", "-o", "out.csv", "--skip-done")
    assert done.returncode == 0, done.stderr
    assert records(tmp_path / "out.csv")[1:] == [["'@a", "Apple", ""], ["'@b", "Berry", ""]]


def test_a_row_with_an_empty_answer_fails(table):
    done = batch("--stop", "Apple", input="@a\n@b\n")
    assert ["error" in row for row in results(done)] == [True, False]
    assert done.returncode == 1
