"""A logit probe appends tokens to a sequence to read the logits after them, then drops them."""

from collections.abc import Generator
from typing import TypeVar

from fireside.runtime.llama.backend import Logits

Result = TypeVar("Result")
# The generator yields the tokens to append, in place of those that it last yielded, and is sent the
# row of logits after them. Meanwhile its sequence is batched like any other.
LogitProbe = Generator[list[int], Logits, Result]
