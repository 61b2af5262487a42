"""Format a serial number of days as a date, a time or a duration."""

import datetime
import re
from collections.abc import Callable

from fireside.runtime.documents.spreadsheet.format_code import (
    ISO_DATE,
    ISO_TIME,
    Token,
    has,
    sections,
)

EPOCH_1900, EPOCH_1904 = datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)
# Excel's 1900 date system has two days that do not exist.
NONEXISTENT_DAYS = {0: (1900, 1, 0), 60: (1900, 2, 29)}
UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
# The locales that stand for the reader's own settings.
SYSTEM_LOCALES = ("f400", "f800", "x-systime", "x-sysdate")
ENGLISH_LANGUAGE_ID = 0x09
GREGORIAN_CALENDAR_IDS = (0, 1, 2)


def date_formatter(tokens: list[Token], is_1904: bool) -> Callable[[float], str]:
    """Build a formatter of serial days, which raises OverflowError beyond the calendar."""
    tokens = _mark_minutes(tokens)
    if _is_locale_dependent(tokens):
        tokens = _mark_minutes(sections(_iso_code(_units(tokens)))[0])
    has_date, has_ampm = not _units(tokens).isdisjoint("ymd"), has(tokens, "ampm")
    places = sum(kind == "digit" for kind, _ in tokens)

    def format_days(days: float) -> str:
        is_negative = days < 0 and not has_date
        ticks = round((abs(days) if is_negative else days) * 86_400 * 10**places)
        seconds, fraction = divmod(ticks, 10**places)
        day = seconds // 86_400
        moment = (EPOCH_1904 if is_1904 else EPOCH_1900) + datetime.timedelta(seconds=seconds)
        if not is_1904 and 0 < day < 60:
            moment += datetime.timedelta(days=1)
        fields = dict(zip("ymdhns", moment.timetuple(), strict=False))
        if not is_1904 and day in NONEXISTENT_DAYS:
            fields |= zip("ymd", NONEXISTENT_DAYS[day], strict=True)
        if has_ampm:
            fields["h"] = moment.hour % 12 or 12
        decimals = iter(f"{fraction:0{places}}")
        parts = ["-"] if is_negative else []
        for kind, text in tokens:
            if kind == "date":
                parts.append(_format_field(text, fields[text[0]], moment))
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

    return format_days


def _mark_minutes(tokens: list[Token]) -> list[Token]:
    """Replace with `n` each `m` that means minutes: one after hours, or before seconds."""
    tokens = [
        Token(kind, text.lower() if kind in ("date", "elapsed") else text) for kind, text in tokens
    ]
    fields = [index for index, token in enumerate(tokens) if token.kind in ("date", "elapsed")]
    units = ["", *(tokens[index].text[0] for index in fields), ""]
    for index, before, after in zip(fields, units, units[2:], strict=False):
        kind, text = tokens[index]
        if kind == "date" and text in ("m", "mm") and (before == "h" or after == "s"):
            tokens[index] = Token(kind, "n" * len(text))
    return tokens


def _units(tokens: list[Token]) -> set[str]:
    return {text[0] for kind, text in tokens if kind == "date"}


def _iso_code(units: set[str]) -> str:
    if units.isdisjoint("hns"):
        return "yyyy-mm" if units == {"y", "m"} else ISO_DATE
    return ISO_TIME if units.isdisjoint("ymd") else f"{ISO_DATE} {ISO_TIME}"


def _is_locale_dependent(tokens: list[Token]) -> bool:
    """Whether a format needs the reader's locale, another calendar, or non-English names."""
    locale = next((text.lower() for kind, text in tokens if kind == "locale"), "en")
    if re.fullmatch("[0-9a-f]{3,8}", locale):
        # An id has the language in its low ten bits, and the calendar in its third byte.
        is_english = int(locale, 16) & 0x3FF == ENGLISH_LANGUAGE_ID
        is_gregorian = int(locale, 16) >> 16 & 0xFF in GREGORIAN_CALENDAR_IDS
    else:
        is_english, is_gregorian = locale.startswith("en"), "," not in locale
    if locale in SYSTEM_LOCALES or has(tokens, "calendar") or not is_gregorian:
        return True
    has_names = any(kind == "date" and text[:3] in ("mmm", "ddd") for kind, text in tokens)
    return has_names and not is_english


def _format_field(code: str, value: int, moment: datetime.datetime) -> str:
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
