"""`fireside batch`, through the real server and engine."""

import json

import pytest

from tests.conftest import FIRESIDE, fireside
from tests.support.processes import interrupt
from tests.support.rows import bad_rows
from tests.support.shell import shared_home, start
from tests.support.terminal import Terminal

CUES = {"@a": ["Apple"], "@b": ["Berry"], "@loop": ["again", "again"], "@code": ["```\nx\n```"]}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    model = {"script": ["Hel", "lo"], "cues": CUES, "context": 1024}
    with shared_home(tmp_path_factory, m=model) as folder:
        yield folder


def batch(*args, **options):
    return fireside("batch", "t/m", *args, **options)


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def answers(text):
    return [(row["id"], row.get("answer")) for row in rows(text)]


def test_results_keep_the_order_of_the_input():
    done = batch("-n", 200, input="@loop\n" + "@a\n@b\n" * 50)
    assert answers(done.stdout) == list(enumerate(["again" * 200, *["Apple", "Berry"] * 50], 1))
    assert done.returncode == 0
    assert "1 of 101 replies were cut short" in done.stderr


def test_no_part_of_a_question_is_dropped(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}
    questions = [
        {"prompt": "What is this?", "images": ["cat.png"]},
        {"messages": [{"role": "user", "content": "What is this?", "images": ["cat.png"]}]},
        {"messages": [call, {"role": "user", "content": "And?"}]},
    ]
    done = batch(input="\n".join(map(json.dumps, questions)))
    assert ["error" in row for row in rows(done.stdout)] == [True] * 3
    (tmp_path / "t.csv").write_text("prompt,system\nHi,@b\n")
    assert answers(batch(tmp_path / "t.csv", "-p", "Say {prompt}").stdout) == [(1, "Berry")]


def test_a_prompt_after_a_finished_conversation_is_a_turn_of_its_own():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    [asked] = rows(batch("-p", "Polite?", input=json.dumps({"messages": turns})).stdout)
    turns.append({"role": "user", "content": "Polite?"})
    [written] = rows(batch(input=json.dumps({"messages": turns})).stdout)
    assert asked["usage"]["prompt_tokens"] == written["usage"]["prompt_tokens"]


def test_bad_rows_give_errors_and_the_rest_run(tmp_path):
    lines = [
        b'{"id": "first", "prompt": "@a", "label": "kept"}',
        b'{"prompt": "cut',
        b'{"id": 7, "question": "hi"}',
        b'{"prompt": 5}',
        b'{"prompt": "%s"}' % (b"x" * 2000),
        b'{"prompt": "d\xc3\xa9j\xc3\xa0 caf\xe9"}',
        b'{"messages": []}',
        b'{"messages": [{"role": "system", "content": "@b"},'
        b' {"role": "user", "content": [{"type": "text", "text": "hi"}]}]}',
    ]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    done = batch(tmp_path / "in")
    results = rows(done.stdout)
    assert [row["id"] for row in results] == ["first", 2, 7, 4, 5, 6, 7, 8]
    assert (results[0]["answer"], results[-1]["answer"]) == ("Apple", "Berry")
    assert results[0]["label"] == "kept"
    causes = [
        "not a whole JSON object",
        '"prompt" or "messages"',
        "$.prompt",
        "1,024",
        "UTF-8",
        "empty",
    ]
    for row, cause in zip(results[1:-1], causes, strict=True):
        assert cause in row["error"]
    assert done.returncode == 1 and "6 of 8 rows failed" in done.stderr


def test_the_options_of_chat_apply_to_every_row():
    assert answers(batch("-s", "@b", input="x\ny").stdout) == [(1, "Berry"), (2, "Berry")]
    assert answers(batch("-p", "@code", "-x", input="x").stdout) == [(1, "x")]
    chosen = batch("--choices", "Apple,Berry", input="@b\n@a")
    assert answers(chosen.stdout) == [(1, "Berry"), (2, "Apple")]


def test_a_dash_is_stdin_or_stdout_and_no_save_keeps_rows_off_the_disk(tmp_path):
    fireside("cache", "clear")
    done = batch("-", "-o", "-", "--no-save", input="@a" + "x" * 900, cwd=tmp_path)
    assert answers(done.stdout) == [(1, "Apple")]
    fireside("stop")
    assert json.loads(fireside("cache", "--json").stdout)["entries"] == 0


def test_a_row_cut_under_a_schema_fails_and_a_bad_schema_fails_once():
    cut = batch("--schema", '{"type": "string", "minLength": 50}', "-n", 2, input="x")
    assert cut.returncode == 1 and "cut short" in rows(cut.stdout)[0]["error"]
    bad = batch("--schema", '{"$ref": "#/nowhere"}', input="x\ny")
    assert (bad.returncode, bad.stdout) == (2, "")


def test_results_stream_and_an_interrupted_run_resumes(tmp_path):
    process = start("batch", "t/m")
    print("@a", file=process.stdin, flush=True)
    first = process.stdout.readline()
    interrupt(process)
    assert (process.wait(), process.stderr.read()) == (130, "")

    out = tmp_path / "out.jsonl"
    out.write_text(first.replace("Apple", "Kept") + '{"id":2,"pro')
    done = batch("-o", out, "--skip-done", input="@a\n@b\n@a\n")
    assert (done.returncode, done.stdout) == (0, "")
    assert answers(out.read_text()) == [(1, "Kept"), (2, "Berry"), (3, "Apple")]


@pytest.mark.parametrize(
    ("earlier", "args", "message"),
    [
        ('{"id":1,"prompt":"other","answer":"x"}\n', ["--skip-done"], "does not answer that row"),
        ("my notes", ["--skip-done"], "does not answer that row"),
        ("@a\n", ["-p", "{promt}"], "it has {prompt}"),
        ("@a\n", ["out"], "is an input too"),
        ("earlier results\n", ["absent"], "cannot read absent"),
    ],
)
def test_a_file_is_not_harmed_by_a_mistake(tmp_path, earlier, args, message):
    (tmp_path / "out").write_text(earlier)
    done = batch("-o", "out", *args, input="@a\n", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert (tmp_path / "out").read_text() == earlier


def test_each_kind_of_bad_row_fails_alone():
    many = [{"role": role, "content": "x"} for role in ["user", "assistant"] * 5001]
    bad = [*bad_rows("prompt"), (json.dumps({"messages": many[:-1]}), "10,001 messages")]
    done = batch(input="\n".join(f'{{"prompt": "@a"}}\n{line}' for line, _ in bad))
    results = rows(done.stdout)
    assert [row["answer"] for row in results[::2]] == ["Apple"] * len(bad)
    for row, (_, words) in zip(results[1::2], bad, strict=True):
        assert words in row["error"]


def test_a_row_too_large_to_send_fails_alone():
    # In JSON, each of these characters takes six bytes.
    first, large, last = rows(batch(input="@a\n" + "\x01" * 12_000_000 + "\n@b").stdout)
    assert (first["answer"], last["answer"]) == ("Apple", "Berry")
    assert "larger than the limit" in large["error"]


def test_a_terminal_shows_a_bar_that_leaves_the_results_whole(tmp_path):
    (tmp_path / "in").write_text("@a\n@b\n" * 5)
    with Terminal([FIRESIDE, "batch", "t/m", tmp_path / "in"], columns=200) as terminal:
        assert terminal.wait() == 0
        assert "━" in terminal.received.decode() and "9/10" in terminal.received.decode()
        assert answers(terminal.text) == list(enumerate(["Apple", "Berry"] * 5, 1))
        assert not terminal.screen.cursor.hidden
