"""Input that would stall or kill the native library is refused, and the engine lives on."""

import pytest

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.llama.vocabulary import MAX_RUN_CHARS
from tests.conftest import fireside
from tests.support.models import real_model
from tests.support.scripted import scripted_model


def test_a_text_far_too_long_is_refused_from_an_estimate(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    with pytest.raises(ContextOverflow, match=r"about [\d,]{10} tokens") as raised:
        session.ask(model, "𓀀𓀁𓀂 " * 1_000_000)
    assert "m.gguf" in raised.value.cause and str(tmp_path) not in raised.value.cause


def test_a_very_long_word_is_counted_or_refused(session):
    model = real_model("smollm2:135m")
    with pytest.raises(InvalidRequest, match="a word"):
        session.ask(model, "a" * (MAX_RUN_CHARS + 1))
    with pytest.raises(ContextOverflow):
        session.ask(model, "a" * (MAX_RUN_CHARS // 2), ctx=256)


def test_an_embedding_models_context_is_capped_at_its_trained_length(home):
    done = fireside("embed", real_model("minilm"), "--ctx", 2048, input="word " * 1000)
    assert done.returncode == 1
    assert "room for 512" in done.stdout + done.stderr
