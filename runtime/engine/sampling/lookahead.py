"""Trying tokens after a reply so far, to read the model's logits, without keeping them."""

from collections.abc import Generator
from typing import TypeVar

from fireside.runtime.llama.backend import Logits

Result = TypeVar("Result")
# It yields the tokens to put after the reply, in place of those that it last yielded, and is sent
# the row of logits that follows them. The sequence runs in its batch meanwhile, as any other does.
Lookahead = Generator[list[int], Logits, Result]
