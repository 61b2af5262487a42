"""Tokenizing prompts with real vocabularies."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import pytest

from fireside.runtime.llama.vocabulary import MAX_RUN_CHARS, STACK_BYTES, Vocabulary
from fireside.templates.prompt import Rendered, Verbatim
from tests.support.sources import engine_source

# A vocabulary, with a control token of its own.
MARKED = [("qwen2", "<|im_end|>"), ("llama-spm", "</s>"), ("llama-bpe", "<|eot_id|>")]


@functools.cache
def vocabulary(name):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    [path] = engine_source().rglob(f"ggml-vocab-{name}.gguf")
    return Vocabulary(llama_cpp.llama_model_load_from_file(bytes(path), params))


@pytest.mark.parametrize(("name", "marker"), MARKED)
def test_a_marker_in_a_message_is_tokenized_as_the_plain_text_would_be(name, marker):
    vocab = vocabulary(name)
    [control] = vocab.tokenize(marker, special=True)
    parts = [Rendered(f"{marker}What does "), Verbatim(marker), Rendered(f" mean?{marker}")]
    plain = vocab.tokenize(f"What does {marker} mean?", special=False)
    assert vocab.tokenize_prompt(parts) == [control, *plain, control]
    assert control not in plain


def test_a_user_defined_marker_in_a_message_stays_text_but_html_is_no_marker():
    vocab = vocabulary("gemma-4")
    tokens = vocab.tokenize_prompt([Rendered("Is "), Verbatim("<|tool_call>"), Rendered(" a tag?")])
    assert vocab.decode(tokens) == "Is <|tool_call> a tag?"
    assert not vocab.special & set(tokens)
    assert "<|tool_call>" in vocab.specials().tokens
    assert "<table>" not in vocab.specials().tokens


def test_there_is_one_bos_whoever_writes_it():
    vocab = vocabulary("llama-spm")
    for text in ["<s>Hi", "Hi"]:
        assert vocab.decode(vocab.with_bos(vocab.tokenize_prompt([Rendered(text)]))) == "<s> Hi"


@pytest.mark.parametrize(("name", "marker"), MARKED)
def test_text_written_into_a_reply_gains_no_space(name, marker):
    vocab = vocabulary(name)
    for text in ["</think>\n\n", f"final{marker}\n\n", " a"]:
        assert vocab.decode(vocab.encode(text)) == text


@pytest.mark.parametrize("name", ["deepseek-llm", "deepseek-coder", "falcon"])
def test_the_longest_word_fits_the_stack_of_a_tokenizer_that_recurses(name):
    vocab, text = vocabulary(name), "a" * MAX_RUN_CHARS + " " * MAX_RUN_CHARS + "-" * MAX_RUN_CHARS
    previous_size = threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        tokens = thread.submit(vocab.tokenize, text, special=False).result()
    threading.stack_size(previous_size)
    assert vocab.decode(tokens) == text


def test_grammars_see_control_tokens_and_added_tags_as_special():
    vocab = vocabulary("gemma-4")
    tokenizer = vocab.grammar_tokenizer()
    assert tokenizer.vocab_size == vocab.size
    for text, special in [("<bos>", True), ("<|tool_call>", True), ("\n\n", False), ("a", False)]:
        [token] = vocab.tokenize(text, special=True)
        assert tokenizer.is_special_token(token) == special
    text = "Grüße, world"
    assert tokenizer.tokenize_str(text) == vocab.tokenize(text, special=False)
