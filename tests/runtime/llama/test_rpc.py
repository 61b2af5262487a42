"""Workers' addresses and answers, and the watch that is kept on them."""

import queue
import time

import pytest

from fireside.runtime import VERSION
from fireside.runtime.core.errors import EngineError, InvalidRequest, NoRoom
from fireside.runtime.llama import rpc
from fireside.runtime.workers.protocol import Offer

KEY = "a key of some length"


def offer(version=VERSION, run="first", busy=False, quiet=0.0):
    return Offer(version, run, [], busy, quiet)


@pytest.fixture
def answers(monkeypatch):
    """What each simulated worker says."""
    answers = {}
    monkeypatch.setattr(rpc, "ask", lambda worker, key: answers.get(worker))
    monkeypatch.setattr(rpc, "INTERVAL", 0.01)
    monkeypatch.setattr(rpc, "_in_use", {})
    return answers


def test_the_port_may_be_left_out():
    assert rpc.endpoint(" Attic ") == "attic:50052"
    assert rpc.endpoint("attic:7") == "attic:7"


@pytest.mark.parametrize("text", [":1", "a:", "a:b", "a:0", "a:70000", "[::1]:7", "http://a:7"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(InvalidRequest, match="not a worker's address"):
        rpc.endpoint(text)


def test_a_worker_of_another_version_or_with_another_model_is_refused(answers):
    answers |= {"old:1": offer(version="0.0.1"), "busy:1": offer(busy=True)}
    with pytest.raises(EngineError, match=r"old:1 runs fireside 0\.0\.1"):
        rpc.offers(["old:1"], KEY)
    with pytest.raises(NoRoom, match="busy:1 holds another model"):
        rpc.offers(["busy:1"], KEY)


def test_a_worker_under_two_names_counts_once(answers):
    answers |= {"localhost:1": offer(), "127.0.0.1:1": offer(), "127.0.0.1:2": offer(run="other")}
    assert list(rpc.offers(answers, KEY)) == ["127.0.0.1:1", "127.0.0.1:2"]


def first_fault(workers, busy_for):
    faults = queue.Queue()
    rpc.watch(workers, lambda: time.monotonic() - busy_for, faults.put)
    return faults.get(timeout=60).message


def test_a_restarted_worker_is_noticed_and_one_without_layers_is_not_missed(answers):
    rpc.depend_on("a:1", offer(), KEY)
    answers["a:1"] = offer(run="second")
    assert first_fault(["unused:1", "a:1"], 0) == "worker a:1 was restarted and lost its layers"


def test_a_step_that_never_ends_is_blamed_on_the_worker_that_last_had_data(answers):
    answers |= {"waiting:1": offer(quiet=400), "stuck:1": offer(quiet=350)}
    for worker in answers:
        rpc.depend_on(worker, offer(), KEY)
    assert first_fault(answers, 400).startswith("worker stuck:1 has not finished a step")
