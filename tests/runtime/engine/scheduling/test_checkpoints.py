"""Hybrid and sliding-window models resume near where a new prompt diverges from the last."""

import pytest

from fireside.templates.conversation import Message
from tests.support.fake_backend import FakeBackend, Rig, image_chunk
from tests.support.random_models import random_model

DOCUMENT = "".join(f"Line {number} of the text.\n" for number in range(70))


@pytest.mark.parametrize("architecture", ["qwen35", "gemma3"])
@pytest.mark.parametrize("form", ["one text", "two parts", "two messages"])
def test_a_second_question_resumes_at_the_end_of_the_document(
    session, tmp_path, architecture, form
):
    model = random_model(tmp_path / "m.gguf", architecture)

    def ask(question):
        messages = {
            "one text": [Message("user", [f"{DOCUMENT}\n{question}"])],
            "two parts": [Message("user", [DOCUMENT.strip(), question])],
            "two messages": [Message("system", [DOCUMENT]), Message("user", [question])],
        }
        return session.ask(model, messages=messages[form], max_tokens=1).done.usage

    ask("a" * 60)
    usage = ask("b" * 60)
    # A byte is a token here, and the template adds 13 to the question.
    assert usage.prompt_tokens - usage.cached_tokens <= 60 + 13 + 6


@pytest.mark.parametrize("kind", ["window", "recurrent"])
@pytest.mark.parametrize("changed", [5, 60, 300, 1500])
def test_in_text_with_no_breaks_the_prefill_is_a_few_times_what_changed(kind, changed):
    rig = Rig(FakeBackend(kind=kind, num_cells=8192))
    rig.ask([1] * 3000, 1)
    assert 3000 - rig.cached[rig.ask([1] * (3000 - changed) + [2] * changed, 1)] <= max(
        32, 4 * changed
    )


def test_a_second_question_about_an_image_does_not_encode_it_again():
    rig, chunk = Rig(FakeBackend(kind="recurrent")), image_chunk(num_positions=300)
    jobs = [rig.ask([1, *[chunk.token] * 300, *[word] * 60], images={1: chunk}) for word in (2, 3)]
    assert rig.cached[jobs[1]] == 301
