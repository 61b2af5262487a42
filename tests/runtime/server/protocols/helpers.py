"""Calls of the official SDKs that several test modules make."""

import pytest


def complete(client, **request):
    """Create a text completion, for which OpenAI's SDK issues a deprecation warning."""
    with pytest.deprecated_call():
        return client.completions.create(**request)
