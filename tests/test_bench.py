"""The benchmark compares its figures fairly, and the docs show what it recorded."""

import asyncio
import time

import pytest

from bench import report
from bench.__main__ import PAGE, RECORD, ROWS
from bench.delay_proxy import DelayProxy
from bench.results import FIRESIDE, LLAMA, OLLAMA, Comparison, Record, Result, Row, compare
from bench.suites.thinking import Question
from fireside.runtime.core.errors import FiresideError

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
