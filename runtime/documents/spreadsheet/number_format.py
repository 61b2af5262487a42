"""Format a cell's value as its number format shows it.

The libraries for this on PyPI lose minus signs, round halves down, or no longer import.
"""

import math
import operator
import re
from collections.abc import Callable
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import partial
from itertools import takewhile

from fireside.runtime.documents.spreadsheet.date_format import date_formatter
from fireside.runtime.documents.spreadsheet.format_code import Token, has, sections

UNSIGNED = re.compile(r"[$€£¥ ]*[\d.,]*[1-9][\d., ]*[%$€£¥]?")
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
# What a placeholder shows where the number has no digit.
PADDING = {"0": "0", "?": " ", "#": ""}
ROUNDING = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)


def general(value: float) -> str:
    """Format a number as General does, but keep every digit, since it may be an id."""
    if isinstance(value, int):
        return str(value)
    if value == 0:
        return "0"
    text = f"{value:.15G}"
    if "E" in text and 1e-9 <= abs(value) < 1e21:
        return f"{_to_decimal(value).normalize():f}"
    return text


def _to_decimal(value: float) -> Decimal:
    # Excel keeps fifteen digits, and the rest of a fraction is the noise of binary arithmetic.
    return Decimal(repr(value) if value % 1 == 0 else f"{value:.15g}")


class NumberFormat:
    def __init__(self, code: str, is_1904: bool) -> None:
        self.is_general = code.lower() in ("", "general")
        parts = sections(code or "General")
        has_text = len(parts) > 3 or has(parts[-1], "text")
        self._text = parts.pop() if has_text else [Token("text", "@")]
        parts = parts[:3]
        # A number that meets no condition has no format.
        if len(parts) < 3 and all(has(part, "condition") for part in parts):
            parts += sections("General")
        # By default the sections are for positive numbers, negative ones, and zero.
        defaults = [[], [">=0"], [">0", "<0"]][len(parts) - 1]
        conditions = [_condition(*pair) for pair in zip(parts, defaults, strict=False)]
        self._conditions = [(COMPARISONS[sign], bound) for sign, bound in conditions]
        self._formatters = [_formatter(part, is_1904) for part in parts]
        # A section that is for negative numbers alone supplies their sign itself.
        self._is_negative = [_is_negative(*each) for each in conditions]
        self._is_negative.append(len(parts) == 2 and conditions[0] in ((">=", 0), (">", 0)))

    def number(self, value: float) -> str:
        if not math.isfinite(value):
            return "#NUM!"
        if self.is_general:
            return general(value)
        index = 0
        for compare, bound in self._conditions:
            if compare(value, bound):
                break
            index += 1
        show = self._formatters[index]
        try:
            if value < 0 and self._is_negative[index]:
                text = show(-value).strip()
                # Red may be the only sign that a number is negative, and text has no colour.
                if index == 0:
                    return text
                if text != self._formatters[0](-value).strip():
                    return f"-{text}" if UNSIGNED.fullmatch(text) else text
            return show(value).strip()
        except OverflowError:
            return general(value)

    def text(self, value: str) -> str:
        if self.is_general:
            return value
        return _substitute(self._text, value)


def _condition(tokens: list[Token], default: str) -> tuple[str, float]:
    condition = next((text for kind, text in tokens if kind == "condition"), default)
    bound = condition.lstrip("<=>")
    return condition.removesuffix(bound), float(bound)


def _is_negative(sign: str, bound: float) -> bool:
    return (sign == "<" and bound <= 0) or (sign in ("<=", "=") and bound < 0)


def _formatter(tokens: list[Token], is_1904: bool) -> Callable[[float], str]:
    if _is_date(tokens):
        return date_formatter(tokens, is_1904)
    tokens = [token for token in tokens if token.kind not in ("condition", "locale")]
    show: Callable[[float], str]
    if has(tokens, "general", "text") or not has(tokens, "digit"):
        show = partial(_format_general, tokens)
    elif has(tokens, "denominator"):
        show = partial(_format_fraction, tokens)
    elif has(tokens, "exponent"):
        show = partial(_format_scientific, tokens)
    else:
        show = FixedPoint(tokens).number
    return partial(_format_signed, show)


def _is_date(tokens: list[Token]) -> bool:
    """Whether a section is a date. `0.0 days` is not: a date has digits only after its point."""
    before_point = list(takewhile(lambda token: token.kind != "point", tokens))
    is_number = has(before_point, "digit") or has(tokens, "general")
    return has(tokens, "date", "elapsed", "ampm", "calendar") and not is_number


def _format_signed(show: Callable[[float], str], value: float) -> str:
    text = show(abs(value))
    # A value that rounds to zero has no sign.
    return f"-{text.lstrip()}" if value < 0 and re.search("[1-9]", text) else text


def _format_general(tokens: list[Token], value: float) -> str:
    return _substitute(tokens, general(value))


def _substitute(tokens: list[Token], value: str) -> str:
    shown = (token for token in tokens if token.kind not in ("condition", "locale"))
    return "".join(value if kind in ("general", "text") else text for kind, text in shown)


class FixedPoint:
    """Placeholders for digits on both sides of a point, with any text among them."""

    def __init__(self, tokens: list[Token]) -> None:
        self.whole: list[Token] = []
        self._decimals: list[Token] = []
        self._is_grouped = False
        self._scale = 0
        side = self.whole
        for index, token in enumerate(tokens):
            if token.kind == "point":
                side = self._decimals
            if token.kind == "percent":
                self._scale += 2
            if token.kind != "comma" or not has(tokens[:index], "digit"):
                side.append(token)
            # A comma between digits groups them, and one after them divides by a thousand.
            elif tokens[index + 1 :] and tokens[index + 1].kind == "digit":
                self._is_grouped = True
            else:
                self._scale -= 3
        self._places = sum(token.kind == "digit" for token in self._decimals)
        if not has(self.whole, "digit"):
            self.whole.append(Token("digit", "#"))
        self.width = sum(token.kind == "digit" for token in self.whole)

    def number(self, value: float) -> str:
        return self.format(self.round(_to_decimal(value)))

    def round(self, value: Decimal) -> Decimal:
        return ROUNDING.quantize(ROUNDING.scaleb(value, self._scale), Decimal(10) ** -self._places)

    def format(self, rounded: Decimal) -> str:
        whole, _, decimals = f"{rounded:f}".partition(".")
        digits = iter(decimals.rstrip("0"))
        after = (
            next(digits, PADDING[text]) if kind == "digit" else text
            for kind, text in self._decimals
        )
        return self._before_point(whole.lstrip("0")) + "".join(after)

    def _before_point(self, digits: str) -> str:
        """Fill the placeholders from the right. The first takes every digit that is left."""
        parts, placed = [], 0
        for kind, text in reversed(self.whole):
            if kind != "digit":
                parts.append(text)
                continue
            taken = digits if placed == self.width - 1 else digits[-1:]
            digits = digits[:-1]
            for digit in reversed(taken or PADDING[text]):
                if self._is_grouped and placed and placed % 3 == 0 and digit != " ":
                    parts.append(",")
                parts.append(digit)
                placed += 1
        return "".join(reversed(parts))


def _format_scientific(tokens: list[Token], value: float) -> str:
    index = next(index for index, token in enumerate(tokens) if token.kind == "exponent")
    mantissa, number = FixedPoint(tokens[:index]), _to_decimal(value)
    # With three digits before the point, the exponent is a multiple of three.
    exponent = number.adjusted() // mantissa.width * mantissa.width if value else 0
    if mantissa.round(number.scaleb(-exponent)) >= 10**mantissa.width:
        exponent += mantissa.width
    letter, plus = tokens[index].text[0], tokens[index].text[1]
    sign = "-" if exponent < 0 else plus.strip("-")
    digits = FixedPoint(tokens[index + 1 :]).number(abs(exponent))
    return mantissa.format(mantissa.round(number.scaleb(-exponent))) + letter + sign + digits


def _format_fraction(tokens: list[Token], value: float) -> str:
    slash = next(index for index, token in enumerate(tokens) if token.kind == "denominator")
    before, code = tokens[:slash], tokens[slash].text
    # The numerator is the last run of placeholders, and any before it are the whole number's.
    for kind in "literal", "digit":
        while before and before[-1].kind == kind:
            before.pop()
    after = "".join(text for _, text in tokens[slash + 1 :])
    if code[0] in PADDING:
        nearest = Fraction(value).limit_denominator(10 ** len(code) - 1)
        numerator, denominator = nearest.as_integer_ratio()
    else:
        numerator, denominator = math.floor(value * int(code) + 0.5), int(code)
    if not has(before, "digit"):
        return "".join(text for _, text in before) + f"{numerator}/{denominator}{after}"
    whole, numerator = divmod(numerator, denominator)
    start = FixedPoint(before).number(whole)
    if not numerator:
        return (start.rstrip() or "0") + after
    return f"{start}{numerator}/{denominator}{after}"
