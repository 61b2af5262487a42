"""What the planner learns from the time that steps take."""

import pytest

from fireside.runtime.engine.scheduling.step_times import StepTimes


def test_chunks_follow_the_measured_speed_and_shrink_while_others_decode():
    slow, fast = StepTimes(), StepTimes()
    slow.record_prefill(1.0, num_tokens=300, num_prefill_tokens=300)
    fast.record_prefill(1.0, num_tokens=10_000, num_prefill_tokens=10_000)
    assert (
        slow.chunk_size(num_seqs=1)
        < slow.chunk_size(num_seqs=0)
        <= 300
        < fast.chunk_size(num_seqs=1)
    )


def test_chunks_grow_where_each_step_has_a_large_fixed_cost():
    def converged_chunk_size(fixed_s, token_s):
        times = StepTimes()
        for _ in range(10):
            num_tokens = min(512, times.chunk_size(num_seqs=0))
            times.record_prefill(fixed_s + token_s * num_tokens, num_tokens, num_tokens)
        return num_tokens

    assert (
        converged_chunk_size(fixed_s=2.0, token_s=0.001),
        converged_chunk_size(fixed_s=0.1, token_s=0.1),
    ) == (512, 64)


def record_steps(times, num_tokens, *seconds):
    for elapsed_s in seconds:
        times.record_decode(elapsed_s, num_tokens, num_seqs=1)


def test_the_cost_of_drafts_in_a_long_context_is_forgotten_in_a_short_one():
    times = StepTimes()
    record_steps(times, 1, 1.0, 1.0)
    record_steps(times, 4, 1.5, 1.5)
    assert times.costs(1, 8)[4] == pytest.approx(1.5, rel=0.01)
    assert times.costs(4, 8) == []
    record_steps(times, 1, 0.2, 0.2)
    assert times.costs(1, 8)[4] < 0.4


def test_no_single_slow_step_rules_a_batch_size_out():
    times = StepTimes()
    record_steps(times, 1, 1.0, 1.0)
    for elapsed_s in (9.0, 1.2, 1.2, 1.2, 9.0):
        record_steps(times, 3, elapsed_s)
        assert times.costs(1, 8)[3] < 1.3
    record_steps(times, 3, 9.0, 9.0)
    assert times.costs(1, 8)[3] > 8
