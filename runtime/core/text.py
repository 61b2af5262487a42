"""Strip terminal control codes from untrusted text, such as a reply or a file's name."""

import re

# Whole escape sequences first, then any control character but tab and newline. With every ESC
# gone, a sequence that is split between two pieces of a reply is harmless too.
CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def printable(text: str) -> str:
    """`text` without the codes that a terminal would obey."""
    return CONTROLS.sub("", text)
