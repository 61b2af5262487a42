"""Fenced code blocks, as models write them."""

import pytest

from fireside.cli.fences import close_fences, first_code_block


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("a\n```py\nx\n\ny\n```\n```\nz\n```", "x\n\ny"),
        ("1. Run:\n   ```sh\n   ls\n     -l\n   ```", "ls\n  -l"),
        ("~~~\n```\n~~~", "```"),
        ("```\n'''\n    ```\n'''\n```", "'''\n    ```\n'''"),
        ("```\ncut", "cut"),
        ("```inline``` only", None),
        ("```md\nRun:\n```sh\nls\n```\nDone\n```\nBye", "Run:\n```sh\nls\n```\nDone"),
        ("Here it is: ```py\nx\n```\nHope this helps.", "x"),
        ("```py\nreturn x```\nHope this helps.", None),
        ("```\n\n```", None),
    ],
)
def test_the_first_code_block_is_extracted(text, code):
    assert first_code_block(text) == code


@pytest.mark.parametrize(
    ("text", "added"),
    [
        ("```py\nx\n```", ""),
        ("```py\nx", "\n```"),
        ("~~~\nx", "\n~~~"),
        ("````\n```\n````", ""),
        ("```md\n```sh\nls", "\n```\n```"),
    ],
)
def test_only_a_block_that_is_left_open_is_closed(text, added):
    assert close_fences(text) == text + added
