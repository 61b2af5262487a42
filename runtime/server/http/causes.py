"""An error's cause as the log may hold it, which is without any of the request's own words."""

import re

from fireside.runtime.core.errors import FiresideError, InvalidRequest

MAX_LENGTH = 500
# A refusal quotes the request only inside quotation marks, or after a colon, where the words of a
# template or a library follow. msgspec's reports of a wrong type or a missing field quote nothing.
QUOTED = re.compile(r"""(?<!\w)['"]|(?<=: )(?!Expected `|Object missing |Invalid enum value )""")
FIELD = re.compile(r" - at `\$[\w.\[\]]*`$")


def cause(error: FiresideError) -> str:
    if not isinstance(error, InvalidRequest):
        # The hints of the others list every stored model, or repeat the docs.
        return error.message[:MAX_LENGTH]
    text = error.message
    if quoted := QUOTED.search(text):
        field = FIELD.search(text)
        text = f"{text[: quoted.start()]}…{field[0] if field else ''}"
    return text[:MAX_LENGTH]
