"""The token ids that an embedding request may bring, with real vocabularies."""

from pathlib import Path
from pydoc_data.topics import topics

from fireside.runtime.engine.embedding import is_foreign
from tests.runtime.llama.test_vocabulary import vocabulary

PROSE = (
    "The committee met on Tuesday to review the harbour's dredging schedule, which had slipped by "
    "several weeks after storms damaged two barges. Engineers recommended postponing the eastern "
    "channel until spring, although fishermen objected that their boats already scrape the bottom."
)


def test_foreign_token_ids_are_detected_for_a_model_that_adds_no_special_tokens():
    qwen = vocabulary("qwen2")
    # Llama 3's vocabulary begins with the whole of OpenAI's cl100k.
    foreign = vocabulary("llama-bpe").tokenize(topics["execmodel"], special=False)
    assert is_foreign(qwen, foreign[:500])
    own = qwen.tokenize(PROSE + " 日本語🙂" + Path(__file__).read_text(), special=False)
    assert not any(is_foreign(qwen, own[at : at + 40]) for at in range(len(own)))
