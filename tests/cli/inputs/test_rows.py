"""The parsers behind the script options: rows, code blocks and escape codes."""

import json
import random

import pytest

from fireside.cli import rows as rows_module
from fireside.cli.answer import first_code_block
from fireside.cli.inputs import quote_file
from fireside.cli.output import printable, to_json
from fireside.cli.rows import Row, read_rows
from fireside.runtime.errors import InvalidRequest


def read(tmp_path, data, name="rows"):
    (tmp_path / name).write_bytes(data)
    return list(read_rows(tmp_path / name, ("prompt", "messages")))


@pytest.mark.parametrize("lines", [["één", "{two}", "3\u2028"], ['{"prompt": "a"}', "b", "{}"]])
def test_rows_are_the_same_however_the_file_is_saved(tmp_path, lines):
    clean = read(tmp_path, "\n".join(lines).encode())
    assert len(clean) == 3
    chance = random.Random(1)
    for _ in range(50):
        end = chance.choice(["\n", "\r\n", "\r"])
        gaps = ["", end, f" \t{end}", "\ufeff"]
        text = "".join(
            chance.choice(gaps) + line + chance.choice(["", " "]) + end for line in lines
        )
        assert read(tmp_path, text.encode()) == clean


def test_only_a_file_of_json_refuses_plain_lines(tmp_path):
    assert read(tmp_path, b"{name} is\n[1]") == [
        Row(1, {"prompt": "{name} is"}),
        Row(2, {"prompt": "[1]"}),
    ]
    for document in [b'[\n{"prompt": "a"},\n]', b'[{"prompt": "a"}]', b'{\n"prompt": "a"\n}']:
        found = read(tmp_path, document)
        assert all(row.problem for row in found) and "jq -c" in found[0].problem
    assert "not a whole JSON object" in read(tmp_path, b"hi", "rows.JSONL")[0].problem
    assert "not a whole JSON object" in read(tmp_path, b'{ "prompt": "a" }\nhi')[1].problem
    assert "not a whole JSON object" in read(tmp_path, b'{"a":' + b"[" * 10**5)[0].problem


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\r\n \n", "is empty"), ("hi\n".encode("utf-16"), "other than UTF-8")],
)
def test_a_file_with_no_rows_to_read_is_refused(tmp_path, data, message):
    with pytest.raises(InvalidRequest, match=message):
        read(tmp_path, data)


def test_an_overlong_line_spoils_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_CHARACTERS", 10)
    for length in range(11, 35):
        long, short = read(tmp_path, b"x" * length + b"\nok\n")
        assert "more than 10" in long.problem and short == Row(2, {"prompt": "ok"})


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("a\n```py\nx\n\ny\n```\n```\nz\n```", "x\n\ny"),
        ("1. Run:\n   ```sh\n   ls\n     -l\n   ```", "ls\n  -l"),
        ("~~~\n```\n~~~", "```"),
        ("```\n'''\n    ```\n'''\n```", "'''\n    ```\n'''"),
        ("```\ncut", "cut"),
        ("```inline``` only", None),
    ],
)
def test_the_first_code_block(text, code):
    assert first_code_block(text) == code


def test_any_quoted_file_is_one_code_block(tmp_path):
    chance = random.Random(2)
    for _ in range(200):
        text = "a" + "".join(chance.choices(["`", "```", "\n", "~~~", " ", "x"], k=12)) + "z"
        (tmp_path / "f").write_text(text)
        assert first_code_block(quote_file(tmp_path / "f")) == text


def test_json_holds_no_bare_control_code():
    text = "é" + "".join(map(chr, range(0xA0)))
    assert to_json(text).isprintable() and json.loads(to_json(text)) == text


def test_no_control_code_survives_however_it_is_split():
    text = "a\x1b[2Jb\x1b]52;c;eA==\x07c\x9b1m\r\x08\td\n"
    assert printable(text) == "abc1m\td\n"
    for cut in range(len(text)):
        joined = printable(text[:cut]) + printable(text[cut:])
        assert joined.replace("\t", "").replace("\n", "").isprintable()
