"""Markdown's fenced code blocks, parsed a line at a time as models write them.

A CommonMark parser would misread two habits of models: opening a block at the end of a sentence,
and nesting blocks without making the outer fence longer.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

FENCE = re.compile(r"(?P<indent> *)(?P<marks>`{3,}(?=[^`]*$)|~{3,})(?P<info>.*)")
FENCE_AFTER_PROSE = re.compile(r"(?P<prose>[^`]*[^`\s]) *(?P<marks>`{3,})(?P<info>\w*)\s*$")


class Fence:
    """An open code block. `feed` it each following line until it is closed."""

    def __init__(self, marks: str, info: str, indent: str = "", prose: str = "") -> None:
        self.marks = marks
        # What follows the marks. Its first word is the language.
        self.info = info.strip()
        self.indent = indent
        # The text before the marks, on the same line.
        self.prose = prose
        self.depth = 1

    def feed(self, line: str) -> str | None:
        """Return the line as code, or None if it closes the block."""
        inner = FENCE.match(line)
        # Four more spaces make a fence part of the code, as in a docstring.
        max_indent = len(self.indent) + 3
        if inner and inner["marks"].startswith(self.marks) and len(inner["indent"]) <= max_indent:
            self.depth += 1 if inner["info"].strip() else -1
        return line.removeprefix(self.indent) if self.depth else None


class FencedCode(NamedTuple):
    code: str
    # The lines that would close the block, if the text ends inside it.
    missing_fences: list[str]


def open_fence(line: str) -> Fence | None:
    """Return the block that this line opens, if any."""
    found = FENCE.match(line) or FENCE_AFTER_PROSE.match(line)
    return Fence(**found.groupdict()) if found else None


def code_blocks(text: str) -> Iterator[FencedCode]:
    """Yield each fenced block. One that is never closed runs to the end."""
    lines = iter(text.split("\n"))
    for fence in filter(None, map(open_fence, lines)):
        code = []
        for line in map(fence.feed, lines):
            if line is None:
                break
            code.append(line)
        yield FencedCode("\n".join(code), [fence.indent + fence.marks] * fence.depth)


def first_code_block(text: str) -> str | None:
    """Return the first block's code, unless it is empty or stray fences leave its end in doubt."""
    code, missing_fences = next(code_blocks(text), FencedCode("", []))
    if not code.strip() or (missing_fences and "```" in code):
        return None
    return code


def close_fences(text: str) -> str:
    """Close the block that `text` ends in, if any."""
    return "\n".join([text, *(end for block in code_blocks(text) for end in block.missing_fences)])


def enclose(text: str, language: str = "") -> str:
    """Put `text` in a fence that nothing in it can close."""
    marks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{marks}{language}\n{text}\n{marks}"
