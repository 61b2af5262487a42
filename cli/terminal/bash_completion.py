"""Completion in bash, which splits a name such as `smollm2:135m` into three words."""

import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress


def complete(run: Callable[[], object]) -> None:
    """Let `run` complete whole names, and give bash only the part after the colon."""
    words = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    joined = re.sub("\n:\n?", ":", "\n".join(words)).split("\n")
    os.environ.update(COMP_WORDS="\n".join(joined), COMP_CWORD=str(len(joined) - 1))
    with redirect_stdout(io.StringIO()) as offered, suppress(SystemExit):
        run()
    start = joined[-1] if words[-1] == ":" else joined[-1].removesuffix(words[-1])
    for name in offered.getvalue().splitlines():
        print(name.removeprefix(start))
