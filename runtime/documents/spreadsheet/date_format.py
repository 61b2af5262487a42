"""A count of days, shown as a date, a time or a duration."""

import datetime
import re
from collections.abc import Callable
from functools import partial

from fireside.runtime.documents.spreadsheet.format_code import (
    ISO_DATE,
    ISO_TIME,
    Token,
    has,
    sections,
)

EPOCH_1900, EPOCH_1904 = datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)
# Excel's first epoch has two days that never were.
FALSE_DAYS = {0: (1900, 1, 0), 60: (1900, 2, 29)}
UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
# A locale is a tag, or a hexadecimal id whose low bits are the language and whose high ones
# choose a calendar. These say that the reader's own system decides.
SYSTEM_LOCALE = re.compile(r"f[48]00|x-sys.*", re.IGNORECASE)
ENGLISH_LOCALE = re.compile(r"(0?1?0)?[0-9a-f]?[048c]?09|en(-\w+)?", re.IGNORECASE)
OTHER_CALENDAR = re.compile(r"[0-9a-f]*([1-9a-f][0-9a-f]|0?[3-8])[0-9a-f]{4}|.*,.*", re.IGNORECASE)


def date_formatter(tokens: list[Token], is_1904: bool) -> Callable[[float], str]:
    """What shows a count of days. It raises OverflowError for one that is no date."""
    tokens = _with_minutes(tokens)
    if _is_local(tokens):
        has_date = any(kind == "date" and text[0] in "ymd" for kind, text in tokens)
        has_time = any(kind == "date" and text[0] in "hns" for kind, text in tokens)
        parts = [code for code, shown in ((ISO_DATE, has_date), (ISO_TIME, has_time)) if shown]
        tokens = _with_minutes(sections(" ".join(parts) or ISO_DATE)[0])
    has_date = any(kind == "date" and text[0] in "ymd" for kind, text in tokens)
    places = sum(kind == "digit" for kind, _ in tokens)
    return partial(_shown, tokens, is_1904, has_date, has(tokens, "ampm"), places)


def _with_minutes(tokens: list[Token]) -> list[Token]:
    """The tokens with `n` for each `m` that means minutes: after hours, or before seconds."""
    tokens = [
        Token(kind, text.lower() if kind in ("date", "elapsed") else text) for kind, text in tokens
    ]
    fields = [at for at, token in enumerate(tokens) if token.kind in ("date", "elapsed")]
    units = ["", *(tokens[at].text[0] for at in fields), ""]
    for at, before, after in zip(fields, units, units[2:], strict=False):
        kind, text = tokens[at]
        if kind == "date" and text in ("m", "mm") and (before == "h" or after == "s"):
            tokens[at] = Token(kind, "n" * len(text))
    return tokens


def _is_local(tokens: list[Token]) -> bool:
    """Whether it takes the reader's settings, another calendar, or names that are not English."""
    has_names = any(kind == "date" and text[:3] in ("mmm", "ddd") for kind, text in tokens)
    return has(tokens, "calendar") or any(
        SYSTEM_LOCALE.fullmatch(text)
        or OTHER_CALENDAR.fullmatch(text)
        or (has_names and not ENGLISH_LOCALE.fullmatch(text))
        for kind, text in tokens
        if kind == "locale"
    )


def _shown(
    tokens: list[Token], is_1904: bool, has_date: bool, has_ampm: bool, places: int, days: float
) -> str:
    is_negative = days < 0 and not has_date
    ticks = round((abs(days) if is_negative else days) * 86_400 * 10**places)
    seconds, fraction = divmod(ticks, 10**places)
    day = seconds // 86_400
    moment = (EPOCH_1904 if is_1904 else EPOCH_1900) + datetime.timedelta(seconds=seconds)
    if not is_1904 and 0 < day < 60:
        moment += datetime.timedelta(days=1)
    fields = dict(zip("ymdhns", moment.timetuple(), strict=False))
    if not is_1904 and day in FALSE_DAYS:
        fields |= zip("ymd", FALSE_DAYS[day], strict=True)
    if has_ampm:
        fields["h"] = moment.hour % 12 or 12
    decimals = iter(f"{fraction:0{places}}")
    parts = ["-"] if is_negative else []
    for kind, text in tokens:
        if kind == "date":
            parts.append(_field(text, fields[text[0]], moment))
        elif kind == "elapsed":
            parts.append(f"{seconds // UNIT_SECONDS[text[0]]:0{len(text)}}")
        elif kind == "ampm":
            halves = text.upper() if len(text) > len("a/p") else text
            parts.append(halves.split("/")[moment.hour // 12])
        elif kind == "digit":
            parts.append(next(decimals))
        elif kind in ("literal", "point", "comma"):
            parts.append(text)
    return "".join(parts)


def _field(code: str, value: int, moment: datetime.datetime) -> str:
    # Names are English, since nothing here sets the process's locale.
    if code[0] == "y":
        return f"{value:04}" if len(code) > 2 else f"{value % 100:02}"
    if code == "mmmmm":
        return f"{moment:%B}"[0]
    if code.startswith("mmm"):
        return f"{moment:%b}" if code == "mmm" else f"{moment:%B}"
    if code.startswith("ddd"):
        return f"{moment:%a}" if code == "ddd" else f"{moment:%A}"
    return f"{value:02}" if len(code) > 1 else str(value)
