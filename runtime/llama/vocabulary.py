"""Tokenize and detokenize with a model's vocabulary."""

import ctypes
import re
import threading
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import llama_cpp
import llguidance
from llguidance.llamacpp import lltokenizer_from_vocab

from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.prompt import Rendered, SpecialTokens, Verbatim

# Some vocabularies make user-defined tokens of spaces and HTML tags, which are ordinary text.
# One is a marker if the chat template uses it, or if it looks like this.
MARKER = re.compile(r"[<\[].*(think|tool|call|arg_|[|｜]).*", re.IGNORECASE)
# Some tokenizers recurse once for each character of a word, and overflow an ordinary stack.
STACK_BYTES = system.MAX_STACK_BYTES
# In characters: the longest word, or run of white space, for which that stack is enough.
MAX_RUN_CHARS = 200_000 * STACK_BYTES // (256 * 2**20)
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN_CHARS + 1}}}|(?<!\s)\s{{{MAX_RUN_CHARS + 1}}}")
_PieceBuffer = ctypes.c_char * 32


class FimTokens(NamedTuple):
    """The markers of a model that was trained to fill in the middle."""

    prefix: int
    suffix: int
    middle: int
    # Before a repository's name, and before each file's.
    repository: int | None
    separator: int | None


class Vocabulary:
    def __init__(self, model: Any, template: str = "") -> None:
        """`model` is llama.cpp's pointer to a model, which may hold a vocabulary alone."""
        self._pointer: Any = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self._pointer)
        self._pieces: dict[int, bytes] = {}
        self._grammar_tokenizer: llguidance.LLTokenizer | None = None
        self._grammar_lock = threading.Lock()

        attrs = [llama_cpp.llama_vocab_get_attr(self._pointer, token) for token in range(self.size)]
        control = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        self._controls = self._by_text(token for token, attr in enumerate(attrs) if attr & control)
        defined = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        added = self._by_text(token for token, attr in enumerate(attrs) if attr & defined)
        self._special = self._controls | {
            text: token
            for text, token in added.items()
            if len(text.strip()) > 2 and (text in template or MARKER.match(text))
        }
        self.special = frozenset(self._special.values())
        self.stop_tokens = frozenset(
            token
            for token in range(self.size)
            if llama_cpp.llama_vocab_is_eog(self._pointer, token)
        )
        count = ctypes.c_int32()
        banned: Any = llama_cpp.llama_vocab_get_suppress_tokens(
            self._pointer, ctypes.pointer(count)
        )
        self.suppressed_tokens: list[int] = banned[: count.value] if count.value else []
        self._bos: int = llama_cpp.llama_vocab_bos(self._pointer)
        self._eos: int = llama_cpp.llama_vocab_eos(self._pointer)

    def specials(self) -> SpecialTokens:
        bos, eos = (self.decode([token]) if token >= 0 else "" for token in (self._bos, self._eos))
        return SpecialTokens(bos, eos, frozenset(self._special), self._controls)

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = _token_to_piece(self._pointer, token)
        return piece

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def tokens_with_prefix(self, text: bytes) -> list[int]:
        """The tokens, other than special ones, whose pieces start with `text`."""

        def start(token: int) -> bytes:
            return self.piece(token)[: len(text)]

        tokens = self._sorted_by_piece
        return tokens[bisect_left(tokens, text, key=start) : bisect_right(tokens, text, key=start)]

    def check_ids(self, tokens: Iterable[int]) -> None:
        """Refuse ids from a client that llama.cpp would abort on."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequest(
                    "an id is not one of this model's tokens",
                    f"use ids from 0 to {self.size - 1}",
                    private=str(token),
                )

    def tokenize(self, text: str, *, special: bool, wrap: bool = False) -> list[int]:
        """Tokenize text. `special` parses control tokens; `wrap` adds the model's BOS and EOS."""
        if len(text) > MAX_RUN_CHARS and _LONG_RUN.search(text):
            raise InvalidRequest(
                f"the text has a word, or a blank, of more than {MAX_RUN_CHARS:,} characters",
                "remove it, or break it into lines",
            )
        data = text.encode()
        capacity = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._pointer, data, len(data), tokens, capacity, wrap, special
            )
            if count >= 0:
                return tokens[:count]
            capacity = -count

    def encode(self, text: str) -> list[int]:
        """Tokenize text that goes in the middle of a reply."""
        if not text:
            return []
        # SentencePiece puts a space before each run of text, and a reply has none there.
        tokens: list[int] = []
        for index, run in enumerate(self._special_pattern.split(text)):
            if index % 2:
                tokens.append(self._special[run])
            elif run:
                tokens += self._tokenize_without_space(run)
        return tokens

    def tokenize_prompt(self, parts: list[Rendered | Verbatim]) -> list[int]:
        """Tokenize a prompt, parsing special tokens only in its `Rendered` parts."""
        if all(isinstance(part, Rendered) for part in parts):
            return self.tokenize("".join(part.text for part in parts), special=True)
        # A cut changes how text merges, so cut only at the template's own special tokens.
        tokens: list[int] = []
        text = [""]
        for part in parts:
            if isinstance(part, Verbatim):
                self._append_part(text, part)
                continue
            for index, run in enumerate(self._special_pattern.split(part.text)):
                if index % 2:
                    tokens += [*self._tokenize_plain(text), self._special[run]]
                    text = [""]
                else:
                    text[-1] += run
        return tokens + self._tokenize_plain(text)

    def escape_specials(self, text: str) -> list[Rendered | Verbatim]:
        """Split text into prompt parts, in which the text of a special token stays text."""
        runs = enumerate(self._special_pattern.split(text))
        return [Verbatim(run) if index % 2 else Rendered(run) for index, run in runs]

    def tokenize_literal(self, text: str, *, spaced: bool = True) -> list[int]:
        """Tokenize a user's text. Unless `spaced`, SentencePiece puts no space before it."""
        pieces = [""] if spaced else ["", ""]
        for part in self.escape_specials(text):
            self._append_part(pieces, part)
        return self._tokenize_plain(pieces)

    def pair_separators(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens that a cross-encoder needs before, between and after two texts."""
        pointer, separator = self._pointer, llama_cpp.llama_vocab_sep(self._pointer)
        if llama_cpp.llama_vocab_type(pointer) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
            return [self._bos], [separator], [separator]
        end = self._eos if self._eos >= 0 else separator
        closing = [end] if llama_cpp.llama_vocab_get_add_eos(pointer) and end >= 0 else []
        between = [separator] if llama_cpp.llama_vocab_get_add_sep(pointer) else []
        return self.with_bos([]), closing + [token for token in between if token >= 0], closing

    def fim(self) -> FimTokens | None:
        roles = ("pre", "suf", "mid", "rep", "sep")
        found = [getattr(llama_cpp, f"llama_vocab_fim_{role}")(self._pointer) for role in roles]
        prefix, suffix, middle, repository, separator = found
        if min(prefix, suffix, middle) < 0:
            return None
        optional = (token if token >= 0 else None for token in (repository, separator))
        return FimTokens(prefix, suffix, middle, *optional)

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Add a BOS if the model needs one and the template has not written it."""
        needs_bos = llama_cpp.llama_vocab_get_add_bos(self._pointer) and tokens[:1] != [self._bos]
        return [self._bos, *tokens] if needs_bos else tokens

    def closing_tokens(self) -> list[int]:
        """The tokens that the model needs after a whole text, such as BERT's separator."""
        return self.tokenize("", special=False, wrap=True)[len(self.with_bos([])) :]

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        # It takes about a second to build, so only the first grammar does.
        with self._grammar_lock:
            if self._grammar_tokenizer is None:
                ends = sorted(self.stop_tokens, key=lambda token: token != self._eos)
                self._grammar_tokenizer = llguidance_tokenizer(self._pointer, ends)
            return self._grammar_tokenizer

    @cached_property
    def _sorted_by_piece(self) -> list[int]:
        return sorted(set(range(self.size)) - self.special - self.stop_tokens, key=self.piece)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _by_text(self, tokens: Iterable[int]) -> dict[str, int]:
        return {text: token for token in tokens if (text := self.decode([token]))}

    def _append_part(self, pieces: list[str], part: Rendered | Verbatim) -> None:
        """Add a part to pieces of text that will be tokenized apart."""
        if isinstance(part, Rendered) or part.text in self._controls:
            pieces[-1] += part.text
        else:
            # llama.cpp finds a user-defined token in any text, unless it is cut in two.
            pieces[-1] += part.text[0]
            pieces.append(part.text[1:])

    def _tokenize_plain(self, text: list[str]) -> list[int]:
        """Tokenize a run of plain text that has been cut into pieces."""
        first, *rest = text
        tokens = self.tokenize(first, special=False)
        return tokens + [token for piece in rest for token in self._tokenize_without_space(piece)]

    def _tokenize_without_space(self, text: str) -> list[int]:
        """Tokenize without the space that SentencePiece puts before a text."""
        tokens = self.tokenize(text, special=False)
        if self.decode(tokens) == text:
            return tokens
        # Let a newline, which SentencePiece never merges, take the space, and then drop both.
        return self.tokenize("\n" + text, special=False)[len(self.tokenize("\n", special=False)) :]


def llguidance_tokenizer(
    vocab: Any, eos_tokens: list[int], slices: list[str] | None = None
) -> llguidance.LLTokenizer:
    """Describe a llama.cpp vocabulary to llguidance, which compiles grammars against it.

    The first grammar after a load waits for this, which pauses the streams for up to a second.
    """
    # llguidance calls a deprecated binding for each token.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return lltokenizer_from_vocab(vocab, eos_token=eos_tokens, slices=slices)


def _token_to_piece(vocab: Any, token: int) -> bytes:
    buffer = _PieceBuffer()
    # A negative result is the size of buffer that the piece needs.
    while (size := llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)) < 0:
        buffer = ctypes.create_string_buffer(-size)
    return buffer.raw[:size]
