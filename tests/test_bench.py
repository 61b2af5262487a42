"""The benchmark judges its figures fairly, and the docs show what it recorded."""

import asyncio
import time
from xml.etree import ElementTree

import pytest

from bench import report
from bench.__main__ import DOCS, RECORD, SUITES
from bench.chart import chart
from bench.delay import Link
from bench.results import FIRESIDE, LLAMA, OLLAMA, Goal, Record, Result, Row
from bench.suites.thinking import Question
from fireside.runtime.core.errors import FiresideError


def result(unit, goal, ours, llama, ollama):
    values = {FIRESIDE: ours, LLAMA: llama, OLLAMA: ollama}
    return Result(Row("row", "A <row>", unit, len(ours), (goal,)), values, "a machine", 7)


def test_ratios_are_paired_by_round_with_the_peer_whose_median_is_best():
    goal = Goal("the best", (LLAMA, OLLAMA), ratio=1.5)
    speeds = result("tok/s", goal, [20, 40, 60], [10, 20, 30], [100, 5, 5])
    assert (speeds.scores(goal), speeds.verdict(goal)) == ([2, 2, 2], "met")
    times = result("s", goal, [20, 40, 50], [10, 20, 30], [100, 5, 5])
    assert (times.scores(goal), times.verdict(goal)) == ([5, 0.125, 0.1], "missed")
    assert "0.12× (0.10×–5.00×) the best; target 1.5×, **missed**" in report.table([times])


@pytest.mark.parametrize(("ours", "verdict"), [(550, "met"), (551, "missed")])
def test_a_margin_is_a_difference(ours, verdict):
    goal = Goal(LLAMA, (LLAMA,), margin=150)
    assert result("MB", goal, [ours], [400], [1]).verdict(goal) == verdict


def test_a_target_is_not_met_while_a_peer_is_missing():
    goal = Goal("the best", (LLAMA, OLLAMA), ratio=1)
    partial = result("tok/s", goal, [20], [10], [])
    assert "| 20.0 | 10.0 | missing | 2.00× the best; target 1×, open |" in report.table([partial])
    words = list(ElementTree.fromstring(chart([partial])).itertext())
    assert {"A <row>", "2.00×", "missing"} <= set(words)


def test_filling_a_page_changes_only_the_marked_place():
    page = "before\n<!-- bench: a -->\nold\n<!-- end: a -->\nafter"
    assert report.fill(page, "a", r"new \1") == page.replace("old", r"new \1")
    with pytest.raises(FiresideError, match="no place for b"):
        report.fill(page, "b", "new")


def test_the_page_shows_the_recorded_figures():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    record = Record.load(RECORD)
    for name, suite in SUITES.items():
        assert f"{report.table(record.of(suite.ROWS))}\n<!-- end: {name} -->" in page


def test_the_link_delays_a_round_trip_and_keeps_its_bytes():
    sent = bytes(range(256)) * 4096

    async def echo(reader, writer):
        writer.write(await reader.readexactly(len(sent)))
        writer.close()

    async def round_trip():
        async with await asyncio.start_server(echo, "127.0.0.1", 0) as far:
            link = Link(far.sockets[0].getsockname()[1])
            link.delay = 0.3
            async with await link.listen() as near:
                reader, writer = await asyncio.open_connection(*near.sockets[0].getsockname())
                began = time.monotonic()
                writer.write(sent)
                assert await reader.read() == sent
                assert time.monotonic() - began >= link.delay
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
