"""Trained models through pipes, batches and the terminal."""

import json
import re

import pytest

from tests.conftest import FIRESIDE, fireside
from tests.support.terminal import Terminal
from tests.trained.conftest import THINKERS

pytestmark = [pytest.mark.trained, pytest.mark.usefixtures("server")]

TAG = re.compile(r"</?(think|response|tool_call)|<\||^(user|assistant)\n")
PRODUCT = "What is 17*23? Give the number alone."
REVIEWS = {
    "Total waste of money": "bad",
    "I loved it": "good",
    "It broke in a day": "bad",
    "Works perfectly, would buy again": "good",
    "Never again": "bad",
    "The best thing I have bought this year": "good",
}


def chat(model, *words):
    done = fireside("chat", model, "--json", *words)
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout)
    assert not TAG.search(reply["answer"]), reply
    return reply


@pytest.mark.parametrize(
    ("flags", "thinks", "reason"),
    [
        (["--think", "--think-budget", 0], False, "budget"),
        (["--think", "--think-budget", 8], True, "budget"),
        (["--think", "--think-for", "0.5s"], True, "time"),
        (["--think", "-n", 24], False, "max_tokens"),
        (["--think", "--think-budget", 20, "-s", "Be brief."], True, "budget"),
        (["--no-think", "-s", "Be brief. /think"], False, None),
    ],
)
def test_a_thought_that_fireside_ends_is_followed_by_the_answer(thinker, flags, thinks, reason):
    reply = chat(thinker, PRODUCT, *flags)
    assert "391" in reply["answer"]
    assert (bool(reply["thinking"]), reply.get("thinking_cut")) == (thinks, reason)


def test_a_model_that_is_sure_stops_thinking(thinker):
    question = "A robe takes 2 bolts of blue fibre and half as much white. How many bolts in all?"
    reply = chat(thinker, question, "--effort", "low")
    assert "3" in reply["answer"] and "Final Answer" not in reply["thinking"]
    # Granite's thought is over before there is a pause to stop at.
    assert reply.get("thinking_cut") == "confident" or reply["usage"]["thinking_tokens"] < 128


def test_a_model_that_cannot_think_says_so(model):
    done = fireside("chat", model, "Say hi", "--think", "-n", 8)
    assert ("not a thinking model" in done.stderr) == (model not in THINKERS)


def test_a_schema_is_filled_with_the_answer(model):
    flags = ["--think", "--think-budget", 8, "--schema", "name, age int"]
    reply = chat(model, "Ada Lovelace died at 36.", *flags)
    assert json.loads(reply["answer"]) == {"name": "Ada Lovelace", "age": 36}


def test_choices_are_right_and_come_with_their_probability(model):
    flags = ["-p", "Good or bad?", "--choices", "good,bad", "--no-think"]
    done = fireside("batch", model, *flags, input="\n".join(REVIEWS))
    rows = list(map(json.loads, done.stdout.splitlines()))
    wrong = [row for row in rows if row["answer"] != REVIEWS[row["prompt"]]]
    # With 400M active parameters, Granite's experts misread the last review.
    assert len(rows) == len(REVIEWS) and len(wrong) <= (0 if model in THINKERS else 1)
    assert all(0.5 <= row["probability"] <= 1 for row in rows)


def test_a_tool_loop_ends_in_the_answer(model, tmp_path):
    (tmp_path / "tools.py").write_text(
        'def weather(city: str):\n    "Get the weather in a city."\n'
        '    return {"city": city, "celsius": 17, "sky": "rain"}\n'
    )
    flags = ["--functions", tmp_path / "tools.py", "--approve", "all", "--effort", "minimal"]
    reply = chat(model, "What is the weather in Oslo?", *flags)
    assert "17" in reply["answer"] and not reply["answer"].startswith(("{", "["))
    assert json.loads(reply["calls"][0]["arguments"]) == {"city": "Oslo"}
    assert len(reply["calls"]) == 1 and bool(reply["thinking"]) == (model in THINKERS)


def test_a_chat_answers_on_tab_and_thinks_on_a_follow_up_with_its_prompt_cached(thinker):
    with Terminal([FIRESIDE, "chat", thinker, "--think", "--stats"], lines=60) as terminal:
        for question, answer in [(PRODUCT, "391"), ("Now add 9. The number alone.", "400")]:
            terminal.ready()
            start = terminal.row
            terminal.type(question + "\r")
            terminal.expect("(Tab: answer now)")
            terminal.type("\t")
            terminal.until(lambda start=start: terminal.row > start and terminal.at_prompt)
            said = "\n".join(terminal.rows(start))
            assert answer in said and "as you asked" in said and not TAG.search(said)
    read, cached = re.search(r"prompt: (\d+) tokens \((\d+) cached", said).groups()
    assert int(cached) > int(read) * 0.6
