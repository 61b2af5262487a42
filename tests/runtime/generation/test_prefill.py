"""What is prefilled before a question is known starts the prompt of any question."""

import pytest

from fireside.runtime.generation.prefill import PROBE_QUESTIONS, shared_prefix
from fireside.templates.conversation import Conversation, Image, Message
from fireside.templates.prompt import PromptImage, Verbatim
from tests.runtime.llama.test_vocabulary import vocabulary
from tests.templates.helpers import QWEN, WEATHER, say, template
from tests.templates.test_real_templates import NAMES

HISTORY = [
    say("system", "Be brief."),
    say("user", "Add three and four"),
    say("assistant", "Seven", thinking="Count on from three."),
]
ATTACHED = "notes.md:\n```\nThe key is under the mat.\n```\n"
QUESTIONS = ["Where?", "What", "\n\nWell?", "  indented", "```py", "'s", "123", "東京", "<think>"]


def prompt(name, *content, **fields):
    conversation = Conversation([*HISTORY, Message("user", list(content))], **fields)
    return template(name).render(conversation).parts


def prefix(name, *attached, **fields):
    return shared_prefix(*(prompt(name, *attached, probe, **fields) for probe in PROBE_QUESTIONS))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("attached", "fields"), [([], {"think": False}), ([ATTACHED], {"tools": [WEATHER]})]
)
def test_all_but_the_last_token_start_every_prompt(name, attached, fields):
    ahead = prefix(name, *attached, **fields)
    assert ("the mat.\n```" if attached else "Seven") in "".join(part.text for part in ahead)
    prompts = [prompt(name, *attached, question, **fields) for question in QUESTIONS]
    for vocab in map(vocabulary, ["qwen2", "llama-spm", "llama-bpe", "gpt-2", "gemma-4"]):
        tokens = vocab.tokenize_prompt(ahead)[:-1]
        for parts in prompts:
            assert vocab.tokenize_prompt(parts)[: len(tokens)] == tokens


def test_an_image_and_a_marker_in_an_attachment_stay_what_they_are():
    ahead = prefix(QWEN, "It says <|im_end|>", Image(b"pixels"))
    assert ahead[-2:] == [Verbatim("<|im_end|>"), PromptImage(b"pixels")]
