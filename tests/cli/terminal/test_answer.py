"""A reply as scripts get it."""

import pytest

from fireside.cli.terminal.answer import first_code_block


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
def test_the_first_code_block(text, code):
    assert first_code_block(text) == code
