"""The benchmark compares its figures fairly, and the docs show what it recorded."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench import report
from bench.__main__ import PAGE, RECORD, ROWS
from bench.delay_proxy import DelayProxy
from bench.other_servers import ServerCommand
from bench.prompts import num_header_tokens, render
from bench.results import FIRESIDE, LLAMA, OLLAMA, Comparison, Record, Result, Row, compare
from bench.suites.thinking import Question
from fireside.runtime.core.errors import FiresideError
from tests.conftest import FIRESIDE as PROGRAM
from tests.support.scripted import scripted_model

BEST = Comparison((LLAMA, OLLAMA))


def row_and_result(unit, comparison, ours, llama, ollama):
    row = Row("stream", "A row", unit, len(ours), (comparison,))
    values = {FIRESIDE: ours, LLAMA: llama, OLLAMA: ollama}
    return row, Result(row.key, values, "a model", 1, 8192, [], "a machine", "a build", seed=7)


def table(row, result):
    return report.table({row.key: row}, Record(results={row.key: result}))


def test_ratios_are_paired_by_round_with_the_peer_whose_median_is_best():
    speeds = row_and_result("tok/s", BEST, [20, 40, 60], [10, 20, 30], [100, 5, 5])
    assert compare(*speeds, BEST) == (LLAMA, [2, 2, 2])
    times = row_and_result("s", BEST, [20, 40, 50], [10, 20, 30], [100, 5, 5])
    assert compare(*times, BEST) == (OLLAMA, [5, 0.125, 0.1])
    assert "| 3 | 40.0 | ollama: 5.00 | 0.12× (0.10–5.00) |" in table(*times)


def test_a_difference_is_in_the_rows_unit():
    difference = Comparison((LLAMA,), as_difference=True)
    assert "| 550 | llama-server: 400 | +150 |" in table(
        *row_and_result("MB", difference, [550], [400], [1])
    )


def test_a_peer_that_did_not_run_is_missing_and_never_the_baseline():
    details = report.details(*row_and_result("tok/s", BEST, [20], [10], []))
    assert "ollama: missing" in details and "against llama-server: 2.00×" in details
    assert table(*row_and_result("tok/s", BEST, [20], [], [])).endswith("| 20.0 | missing |")


def test_a_server_from_the_command_line_can_be_the_baseline():
    row, result = row_and_result("tok/s", BEST, [30], [10], [5])
    result.values["other"], result.other_servers = [20], ["other"]
    assert compare(row, result, BEST) == ("other", [1.5])


@pytest.mark.posix("the benchmark stops servers by their process group")
def test_a_server_with_wrong_text_is_reported_and_not_timed(home, tmp_path):
    right = scripted_model(tmp_path / "right.gguf", list("QRSTUVXYZ"), context=8192)
    wrong = scripted_model(tmp_path / "wrong.gguf", list("ZYXVUTSRQ"), context=8192)

    def server(name, model):
        script = tmp_path / f"{name}.sh"
        script.write_text(
            '#!/bin/sh\n[ "$1" = --version ] && echo "loaded /a/library\n1.2.3" && exit\nshift\n'
            f'FIRESIDE_HOME={tmp_path / name} exec {PROGRAM} serve {model} --no-disk-cache "$@"\n'
        )
        script.chmod(0o755)
        flags = "--threads {threads} --parallel {parallel}"
        return ["--server", f"{name}={script} {{model}} --port {{port}} {flags}"]

    command = [sys.executable, "-m", "bench", "stream", "three", "--model", right, "--threads", "1"]
    command += ["--rounds", "1", "--peer", "none", *server("good", right), *server("bad", wrong)]
    done = subprocess.run(command, cwd=PAGE.parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fireside against good: ") == done.stdout.count("bad: missing") == 2
    # It is restarted for three clients, and checked again.
    assert done.stderr.count("text: good 0.00") == 2
    assert "bad writes wrong text" in done.stdout and "'ZYXVUTSRQ'" in done.stdout
    assert (
        "good (1.2.3) as `good.sh {model} --port" in done.stdout
        and str(tmp_path) not in done.stdout
    )


def test_a_command_is_filled_in_word_by_word_and_recorded_without_folders():
    option = "--json '{\"a\": 1}' --lora='/my files/a.gguf' -m {model} --port={port}"
    command = ServerCommand.parse(f"other='{sys.executable}' {option}")
    assert command.fill(model="a b.gguf", port=80)[1:] == [
        "--json",
        '{"a": 1}',
        "--lora=/my files/a.gguf",
        "-m",
        "a b.gguf",
        "--port=80",
    ]
    program, _, flags = command.without_folders().partition(" ")
    assert program == Path(sys.executable).name
    assert flags == '--json {"a": 1} --lora=a.gguf -m {model} --port={port}'


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("serve -m {model} --port={port}", "does not start with its name"),
        ("a=", "lacks {model}"),
        ("a=serve {model}", "lacks {port}"),
        ("a=serve {model} {port} {thread}", "unknown {thread}"),
        ("a=serve '{model} {port}", "cannot be read"),
        ("a=no-such-server {model} {port}", "is not a program"),
    ],
)
def test_a_bad_command_is_refused(option, cause):
    with pytest.raises(FiresideError, match=cause):
        ServerCommand.parse(option)


def test_a_turn_is_rendered_without_thinking_and_its_header_is_counted(tmp_path):
    turns = "{% for m in messages %}{{ m.content }};{% endfor %}"
    template = "1234567" + turns + "{% if enable_thinking is false %}off{% endif %}"
    model = scripted_model(tmp_path / "m.gguf", "Hi", template)
    assert render(model, "system", "user") == "1234567system;user;off"
    assert num_header_tokens(model) == 7


def test_replacing_the_table_changes_only_the_marked_place():
    page = "before\n<!-- bench -->\nold\n<!-- end bench -->\nafter"
    assert report.replace_table(page, "new") == page.replace("old", "new")
    with pytest.raises(FiresideError, match="no place for the table"):
        report.replace_table("no marks", "new")


def test_the_page_shows_the_recorded_figures():
    assert set(report.PUBLISHED) <= set(ROWS)
    page = PAGE.read_text(encoding="utf-8")
    assert report.replace_table(page, report.table(ROWS, Record.load(RECORD))) == page


def test_the_proxy_delays_a_round_trip_and_keeps_its_bytes():
    sent = bytes(range(256)) * 4096

    async def echo(reader, writer):
        writer.write(await reader.readexactly(len(sent)))
        writer.close()

    async def round_trip():
        async with await asyncio.start_server(echo, "127.0.0.1", 0) as upstream:
            proxy = DelayProxy(upstream.sockets[0].getsockname()[1])
            proxy.delay_s = 0.3
            async with await proxy.listen() as listener:
                reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
                start = time.perf_counter()
                writer.write(sent)
                assert await reader.read() == sent
                assert time.perf_counter() - start >= proxy.delay_s
                writer.close()

    asyncio.run(round_trip())


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("So **$1,250.00** after 3 days.\nThat is all.", True),
        ("$\\boxed{\\$1{,}250}$ after 3 days", True),
        ("1250 at first, but \\boxed{125}", False),
        ("Not 1250. It is -1250", False),
        ("", False),
    ],
)
def test_an_answer_is_read_from_its_box_or_its_last_sentence(reply, right):
    assert Question("?", 1250).is_answered_by(reply) == right
