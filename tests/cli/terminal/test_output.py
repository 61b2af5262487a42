"""No code that a terminal would obey gets out."""

import json

from fireside.cli.terminal.output import to_json
from fireside.runtime.core.text import printable


def test_json_holds_no_bare_control_code():
    text = "é" + "".join(map(chr, range(0xA0)))
    assert to_json(text).isprintable() and json.loads(to_json(text)) == text


def test_no_control_code_survives_however_it_is_split():
    text = "a\x1b[2Jb\x1b]52;c;eA==\x07c\x9b1m\r\x08\td\n"
    assert printable(text) == "abc1m\td\n"
    for cut in range(len(text)):
        joined = printable(text[:cut]) + printable(text[cut:])
        assert joined.replace("\t", "").replace("\n", "").isprintable()
