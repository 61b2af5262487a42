"""What the engine's main loop reports when preprocessing a request hits a bug."""

import pytest

from fireside.runtime.engine.loop import internal_error


def test_an_internal_error_quotes_no_request_text_and_keeps_its_path_private():
    with pytest.raises(ValueError, match="a secret") as raised:
        int("a secret")
    error = internal_error(raised.value)
    assert "secret" not in str(error)
    assert "ValueError" in error.cause and "/" not in error.cause
    assert __file__ in error.private
