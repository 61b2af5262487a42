"""Expand `${NAME}` in a server's settings, and keep those settings out of error messages."""

import os
import re
from collections.abc import Iterable

from fireside.runtime.core.errors import InvalidRequest

REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<default>[^}]*))?\})?")
URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)")
# A shorter value, such as `true` or `info`, is more likely a word of the message.
MIN_SECRET_CHARACTERS = 6
MASK = "***"


def expand(text: str, origin: str) -> str:
    """Fill in `${NAME}` and `${NAME:-DEFAULT}` from the environment. `$${` stands for `${`."""

    def value(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$${":
            return "${"
        if name is None:
            raise InvalidRequest(
                f"{origin} has a `${{` that names no variable",
                "write ${NAME} or ${NAME:-DEFAULT}, or $${ for the characters themselves",
            )
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise InvalidRequest(
                f"{origin} needs the environment variable {name}, which is not set",
                f"export {name}, or write ${{{name}:-}} if it may be empty",
            )
        return os.environ[name]

    return REFERENCE.sub(value, text)


def referenced_values(text: str) -> list[str]:
    names = [reference["name"] for reference in REFERENCE.finditer(text)]
    return [os.environ.get(name, "") for name in names if name]


def mask(text: str, secrets: Iterable[str]) -> str:
    """Replace the secrets, and the credentials of any URL, in text that a server wrote."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARACTERS:
            text = text.replace(secret, MASK)
    return URL_CREDENTIALS.sub(MASK, text)
