"""Workers' addresses and answers, and the checks of their health."""

import queue
import time

import pytest

from fireside.runtime import VERSION
from fireside.runtime.core.errors import EngineError, InvalidRequest, OutOfMemory
from fireside.runtime.workers import rpc_client
from fireside.runtime.workers.protocol import Offer

KEY = "a key of some length"


def offer(version=VERSION, run_id="first", busy=False, idle_s=0.0):
    return Offer(version, run_id, [], busy, idle_s)


@pytest.fixture
def answers(monkeypatch):
    """What each simulated worker says."""
    answers = {}
    monkeypatch.setattr(rpc_client, "fetch_offer", lambda worker, key: answers.get(worker))
    monkeypatch.setattr(rpc_client, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(rpc_client, "_in_use", {})
    return answers


def test_the_port_may_be_left_out():
    assert rpc_client.parse_address(" Attic ") == "attic:50052"
    assert rpc_client.parse_address("attic:7") == "attic:7"


@pytest.mark.parametrize("text", [":1", "a:", "a:b", "a:0", "a:70000", "[::1]:7", "http://a:7"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(InvalidRequest, match="not a worker's address"):
        rpc_client.parse_address(text)


def test_a_worker_of_another_version_or_with_another_model_is_refused(answers):
    answers |= {"old:1": offer(version="0.0.1"), "busy:1": offer(busy=True)}
    with pytest.raises(EngineError, match=r"old:1 runs fireside 0\.0\.1"):
        rpc_client.fetch_offers(["old:1"], KEY)
    with pytest.raises(OutOfMemory, match="busy:1 holds another model"):
        rpc_client.fetch_offers(["busy:1"], KEY)


def test_a_worker_under_two_names_counts_once(answers):
    answers |= {
        "localhost:1": offer(),
        "127.0.0.1:1": offer(),
        "127.0.0.1:2": offer(run_id="other"),
    }
    assert list(rpc_client.fetch_offers(answers, KEY)) == ["127.0.0.1:1", "127.0.0.1:2"]


def first_fault(workers, busy_for_s):
    faults = queue.Queue()
    rpc_client.watch(workers, lambda: time.perf_counter() - busy_for_s, faults.put)
    return faults.get(timeout=60).message


def test_a_restarted_worker_is_noticed_and_one_without_layers_is_ignored(answers):
    rpc_client.mark_in_use("a:1", offer(), KEY)
    answers["a:1"] = offer(run_id="second")
    assert first_fault(["unused:1", "a:1"], 0) == "worker a:1 was restarted and lost its layers"


def test_a_step_that_never_ends_is_blamed_on_the_worker_that_last_had_data(answers):
    answers |= {"waiting:1": offer(idle_s=400), "stuck:1": offer(idle_s=350)}
    for worker in answers:
        rpc_client.mark_in_use(worker, offer(), KEY)
    assert first_fault(answers, 400).startswith("worker stuck:1 has not finished a step")
