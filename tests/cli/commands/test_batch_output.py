"""What `fireside batch -o` writes: the user's cells, and resuming after a stop."""

import csv
import io
import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from fireside.cli.batch.output_file import OutputFile
from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write
from tests.conftest import fireside
from tests.support.scripted import scripted_model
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
    with shared_home(
        tmp_path_factory, m={"script": ["Hel", "lo"], "cues": CUES, "context": 256}
    ) as folder:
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


def test_no_cell_becomes_a_formula_and_harmless_ones_come_back_unchanged(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", " =1", "\t=1", "＝1", "- a\n- b", "-2-3", "+1+A1"]
    formulas += ["@a|' /c calc'!A0", "+44 20 7946 0000+cmd|x!A0", "-1*SUM(2)"]
    harmless = ["a;=1", "-2.5", "+44 20 7946 0000", "+1 (555) 123-4567", "@ada", "@ada thanks!"]
    harmless += ["    return x", "\treturn x", "-", "-$5.00", "-5 °C", "-1e-3", "'quoted", "end "]
    cells = [*formulas, *harmless]
    rows = "\n".join(json.dumps({"prompt": "@sum", "=x": cell}) for cell in cells)
    batch("-o", "out.csv", input=rows)
    header, *written = records(tmp_path / "out.csv")
    assert header == ["prompt", "'=x", "answer", "error"]
    assert [row[1] for row in written] == [*(f"'{cell}" for cell in formulas), *harmless]
    assert {row[2] for row in written} == {"'=SUM(A1)"}
    assert ',"a;=1",' in (tmp_path / "out.csv").read_text()
    assert f"{len(cells)} rows are done" in batch("-o", "out.csv", input=rows).stderr


def test_every_key_of_every_row_gets_a_column_of_its_own(tmp_path):
    rows = '{"prompt": "Hi", "n": 1, "N": 2}\n{"prompt": "Hi", "N": 3, "late": 19.90}'
    assert batch("-o", "out.csv", input=rows).returncode == 0
    assert records(tmp_path / "out.csv") == [
        ["prompt", "n", "N", "late", "answer", "error"],
        ["Hi", "1", "2", "", "Hello", ""],
        ["Hi", "", "3", "19.90", "Hello", ""],
    ]
    for name in "out.csv", "out.jsonl", "out.jsonl":
        assert batch("-o", name, input=rows).returncode == 0


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_failed_rows_are_tried_again_in_their_places(tmp_path, name):
    rows, out = f"@a\n{'x' * 120}@b\n@a\n{'x' * 120}@a\n", tmp_path / name
    assert "2 of 4 rows failed" in batch("-o", name, "--ctx", 100, input=rows).stderr
    with atomic_write(out, 0o600) as file:
        file.write(out.read_bytes().replace(b"Apple", b"Kept"))
    done = batch("-o", name, "--ctx", 256, input=rows + "@b")
    assert done.returncode == 0 and "2 that failed are tried again" in done.stderr
    assert "".join(re.findall("Kept|Apple|Berry", out.read_text())) == "KeptBerryKeptAppleBerry"
    assert system.is_private(out)
    hidden = sorted(path.name for path in tmp_path.glob(".*"))
    assert hidden == [f".{name}.fireside"]


def test_retries_that_are_interrupted_keep_all_that_is_done(tmp_path):
    def changes():
        yield range(1, 2), b"BB"
        raise KeyboardInterrupt

    (out := tmp_path / "out").write_text("abcde")
    with pytest.raises(KeyboardInterrupt), ExitStack() as locks:
        OutputFile(out, locks).splice(changes())
    assert out.read_text() == "aBBcde"


def test_a_batch_that_was_killed_resumes_with_the_same_command(tmp_path):
    out = tmp_path / "out.jsonl"
    with start("batch", "t/m", "-o", out) as first:
        print("@a", file=first.stdin, flush=True)
        while first.poll() is None and not (out.exists() and out.read_text()):
            time.sleep(0.02)
        first.kill()
    out.write_text(out.read_text().replace("Apple", "Kept") + '{"id":2,"pro')
    assert batch("-o", out, input="@a\n@b").returncode == 0
    assert [json.loads(line)["answer"] for line in out.open()] == ["Kept", "Berry"]


def test_only_overwrite_replaces_another_file_or_another_job_s_results(tmp_path):
    (out := tmp_path / "out.jsonl").write_text("my notes")
    for flags, answer in (["-p", "@a"], "Apple"), (["-p", "@b"], "Berry"):
        before = out.read_text()
        done = batch("-o", out, *flags, input="x")
        assert done.returncode == 2 and "--overwrite" in done.stderr
        assert out.read_text() == before
        assert batch("-o", out, *flags, "--overwrite", input="x").returncode == 0
        assert json.loads(out.read_text())["answer"] == answer


def test_rows_after_the_files_are_refused_if_they_may_as_well_be_on_stdin():
    for name, text in ("a.md", "x"), ("b.md", "@b"), ("rows", "one\ntwo"):
        Path(name).write_text(text)
    assert [row["answer"] for row in results(batch("-f", "a.md", "b.md", "rows"))] == ["Berry"] * 2
    assert len(results(batch("-", "-f", "a.md", "b.md", input="1\n2\n3"))) == 3
    done = batch("-f", "a.md", "b.md", input="1\n2\n3")
    assert done.returncode == 2 and "b.md may be the rows" in done.stderr


@pytest.mark.parametrize(
    ("args", "row", "error"),
    [
        (["--stop", "Apple"], "@a", "--stop"),
        (["-x"], "@a", "no code block"),
        ([], "@loop", "the context filled up"),
    ],
)
def test_an_answer_that_is_not_as_asked_fails_its_row(args, row, error):
    done = batch(*args, input=row)
    assert done.returncode == 1 and error in results(done)[0]["error"]


def test_cells_that_version_0_2_stripped_and_escaped_are_still_its_rows(table, tmp_path):
    table.write_text('note\n"  @a"\n@b\n')
    (tmp_path / "out.csv").write_bytes(b"note,answer,error\r\n'@a,Kept,\r\n")
    assert batch(table, "-p", "{note}", "-o", "out.csv", "--skip-done").returncode == 0
    assert [row[1] for row in records(tmp_path / "out.csv")] == ["answer", "Kept", "Berry"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_table_results_resume_from_wherever_they_were_cut(tmp_path, name):
    args, out = ("t.csv", "-p", "{review}", "-o", name), tmp_path / name
    batch(*args)
    whole = out.read_bytes().replace(b"Apple", b"Kept")
    for mark in b"Broke\n", b"one\n", b"Hel":
        out.write_bytes(whole[: whole.index(mark) + len(mark)])
        assert batch(*args).returncode == 0
        assert out.read_bytes() == whole
    out.write_bytes(whole[:7])
    batch(*args)
    assert out.read_bytes() == whole.replace(b"Kept", b"Apple")


def test_a_cut_reply_is_marked_in_a_table_and_is_no_failure(tmp_path):
    for _ in range(2):
        done = batch("-n", 2, "-o", "out.csv", input="@loop")
        assert done.returncode == 0 and "1 of 1 replies were cut short" in done.stderr
    assert records(tmp_path / "out.csv")[1:] == [["@loop", "againagain", "the reply was cut short"]]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_results_of_other_settings_or_rows_are_not_resumed(table, tmp_path, name):
    flags = ["-p", "{review}", "--choices", "Apple,Berry", "-t", "0"]
    batch(table, *flags, "-o", name)
    before = (tmp_path / name).read_bytes()
    done = batch(table, "-p", "{note}", "--choices", "a,b", "-s", "Hi", "-o", name)
    assert done.returncode == 2
    assert (
        "the prompt (-p) is different, --choices is different, --temperature is missing,"
        " the system prompt is new" in done.stderr
    )
    assert batch(table, *flags, "-o", name, "--threads", 1).returncode == 0
    table.write_text(TABLE.replace("fine", "changed"))
    assert "result 3 in" in batch(table, *flags, "-o", name).stderr
    assert (tmp_path / name).read_bytes() == before
    assert "review" not in (tmp_path / f".{name}.fireside").read_text()


def test_a_column_that_was_added_or_removed_prevents_resuming(table):
    table.write_text("prompt,n\n@a,1\n")
    batch(table, "-o", "out.jsonl")
    for text in "prompt,n,system\n@a,1,Be brief\n", "prompt\n@a\n":
        table.write_text(text)
        assert "does not answer that row" in batch(table, "-o", "out.jsonl").stderr


def test_a_model_that_was_replaced_prevents_resuming(tmp_path):
    for word, status in ("Apple", 0), ("Apple", 0), ("Berry", 2):
        # Windows cannot overwrite a model that is loaded.
        fireside("stop", tmp_path / "m.gguf")
        model = scripted_model(tmp_path / "m.gguf", [word])
        done = fireside("batch", model, "-o", "out.jsonl", input="Hi")
        assert done.returncode == status
    assert "the model's file is different" in done.stderr


def test_fractions_have_a_decimal_comma_between_semicolons(table, tmp_path):
    table.write_text("note;n\n@b;1.5\n")
    batch(table, "-p", "{note}", "--choices", "Apple,Berry", "-o", "out.csv")
    assert records(tmp_path / "out.csv", delimiter=";")[1] == ["@b", "1.5", "Berry", "1,0", ""]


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


def test_the_lock_survives_a_rewrite_of_the_output(tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("old\n")
    with ExitStack() as locks:
        OutputFile(out, locks).splice([(range(3), b"new")])
        with pytest.raises(InvalidRequest, match="another batch is writing"):
            OutputFile(out, locks)
    assert out.read_text() == "new\n"


def test_a_table_of_the_users_own_is_not_taken_for_results(tmp_path):
    (tmp_path / "out.csv").write_text("my,data\n1,2")
    done = batch("t.csv", "-o", "out.csv", "--skip-done")
    assert done.returncode == 2 and "other columns" in done.stderr
    assert (tmp_path / "out.csv").read_text() == "my,data\n1,2"


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_results_of_version_0_1_resume(tmp_path, name):
    rows = '{"ID": "k", "Prompt": "@a", "label": 1}\n{"x": 1}\n{"prompt": "@b"}'
    earlier = (
        '{"id":"k","prompt":"@a","answer":"Kept","thinking":"","finish_reason":"stop","usage":'
        '{"prompt_tokens":9,"cached_tokens":0,"completion_tokens":2,"thinking_tokens":0}}\n'
        '{"id":2,"error":"a JSON row needs exactly one of \\"prompt\\" or \\"messages\\""}\n'
    )
    (tmp_path / name).write_text(earlier)
    done = batch("-o", name, "--skip-done", input=rows)
    assert "1 that failed are tried again" in done.stderr and "1 of 3 rows failed" in done.stderr
    kept, _, last = (tmp_path / name).read_text().splitlines()
    assert (kept, json.loads(last)["answer"]) == (earlier.splitlines()[0], "Berry")


def test_a_choice_s_probability_is_a_key_and_a_column_of_its_own(table, tmp_path):
    table.write_text("note,probability\n@b,high\n")
    flags = [table, "-p", "{note}", "--choices", "Apple,Berry"]
    [result] = results(batch(*flags))
    assert (result["probability"], result["input_probability"]) == (1, "high")
    assert results(batch(table, "-p", "{note}"))[0]["probability"] == "high"
    table.write_text("note\n@b\n")
    batch(*flags, "-o", "out.csv")
    assert records(tmp_path / "out.csv") == [
        ["note", "answer", "probability", "error"],
        ["@b", "Berry", "1.0", ""],
    ]


def test_choices_that_version_0_2_began_resume_in_its_columns(table, tmp_path):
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
    done = batch(table, "-p", "{note}", "--choices", "Apple,Berry", "-o", "out.csv")
    assert done.returncode == 0, done.stderr
    assert records(tmp_path / "out.csv")[1:] == [["'@a", "Apple", ""], ["@b", "Berry", ""]]
