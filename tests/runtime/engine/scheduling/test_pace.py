"""What the planner learns from the time that steps take."""

import pytest

from fireside.runtime.engine.scheduling.pace import Pace


def test_chunks_follow_the_measured_speed_and_shrink_beside_streams():
    slow, fast = Pace(), Pace()
    slow.record_prefill(1.0, size=300, prefilled=300)
    fast.record_prefill(1.0, size=10_000, prefilled=10_000)
    assert slow.chunk(streams=1) < slow.chunk(streams=0) <= 300 < fast.chunk(streams=1)


def test_chunks_grow_where_each_step_has_a_large_fixed_cost():
    def settled(fixed, each):
        pace = Pace()
        for _ in range(10):
            size = min(512, pace.chunk(streams=0))
            pace.record_prefill(fixed + each * size, size, size)
        return size

    assert (settled(fixed=2.0, each=0.001), settled(fixed=0.1, each=0.1)) == (512, 64)


def test_the_cost_of_drafts_in_a_long_context_is_forgotten_in_a_short_one():
    pace = Pace()
    pace.record_decode(1.0, size=1, streams=1)
    pace.record_decode(1.5, size=4, streams=1)
    assert pace.costs(1, 8)[4] == pytest.approx(1.5)
    assert pace.costs(4, 8) == []
    pace.record_decode(0.2, size=1, streams=1)
    assert pace.costs(1, 8)[4] < 0.4
