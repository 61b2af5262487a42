"""Results reach the model beside their own calls, however a client orders them."""

import random
import re

import pytest

from fireside.templates.conversation import Call, Message
from tests.support.sources import template_names
from tests.templates.helpers import CLOCK, GEMMA, WEATHER, render_text, say, template

NAMES = [name for name in template_names() if not re.search("-tts$|translategemma", name)]
QUESTION = say("user", "Weather?")
CALLS = [Call(f"call_{n}", "weather", f'{{"city": "text-{n}"}}') for n in range(3)]
RESULTS = [say("tool", f"text-{n + 3}", call_id=f"call_{n}") for n in range(3)]


def calling(*calls):
    return Message("assistant", calls=list(calls))


def prompt(name, *messages):
    return render_text(template(name), QUESTION, *messages, tools=[WEATHER, CLOCK])


@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_results_and_the_split_of_a_turn_change_nothing(name):
    rng, note = random.Random(name), say("user", "An image")
    clean = prompt(name, calling(*CALLS), *RESULTS, note)
    for _ in range(3):
        turns = rng.choice([[calling(*CALLS)], map(calling, CALLS)])
        assert prompt(name, *turns, *rng.sample([*RESULTS, note], 4)) == clean


@pytest.mark.parametrize("name", NAMES)
def test_no_call_or_result_is_lost_for_lack_of_the_other(name):
    later = say("user", "Well?")
    stray = prompt(name, say("assistant", "Wait"), RESULTS[0], later)
    unanswered = prompt(name, calling(*CALLS[:2]), RESULTS[0], later)
    assert "text-3" in stray and {*re.findall(r"text-\d", unanswered)} == {
        f"text-{n}" for n in (0, 1, 3)
    }


def test_calls_with_no_ids_are_paired_by_name():
    calls = calling(Call("", "weather", "{}"), Call("", "clock", "{}"))
    results = say("tool", "noon", name="clock"), say("tool", "30 C", name="weather")
    shown = re.findall(r"response:(\w+).*?(noon|30 C)", prompt(GEMMA, calls, *results))
    assert shown == [("weather", "30 C"), ("clock", "noon")]
