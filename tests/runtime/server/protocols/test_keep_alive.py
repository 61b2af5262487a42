"""Ollama's `keep_alive`, on its routes."""

import random

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import UNITS
from fireside.runtime.server.protocols.ollama.keep_alive import parse_keep_alive
from tests.runtime.server.conftest import store
from tests.support.servers import wait_for


def test_a_duration_is_the_sum_of_its_terms():
    rng = random.Random(0)
    for _ in range(500):
        counts = rng.choices(["0", "5", "90", "1.5", ".25", "2."], k=rng.randint(1, 4))
        terms = [(count, rng.choice(list(UNITS))) for count in counts]
        sign = rng.choice(["", "+", "-"])
        seconds = float(f"{sign}1") * sum(float(count) * UNITS[unit] for count, unit in terms)
        assert parse_keep_alive(sign + "".join(map("".join, terms))) == pytest.approx(seconds)
    assert [parse_keep_alive(each) for each in ["1h30m", "0", "-1", 7, "", None]] == [
        5400,
        0,
        -1,
        7,
        None,
        None,
    ]


@pytest.mark.parametrize("text", ["soon", "5 m", "1d", "m", "-", "1h30", "nan", "1" * 99 + "x"])
def test_anything_else_is_refused(text):
    with pytest.raises(InvalidRequest, match="not a duration"):
        parse_keep_alive(text)


def test_zero_unloads_a_model_at_once_or_after_its_reply(shared_home, ollama_client):
    name = store(shared_home, "test/brief", ["Bye"])

    def is_loaded():
        return name in [model.model for model in ollama_client.ps().models]

    assert ollama_client.generate(name, keep_alive="10m").done_reason == "load"
    assert is_loaded()
    assert ollama_client.chat(name, keep_alive=0).done_reason == "unload"
    assert not is_loaded()
    assert ollama_client.generate(name, "Hi", keep_alive="0s").response == "Bye"
    wait_for(lambda: not is_loaded())
