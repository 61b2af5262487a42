"""The syntax of Excel's number formats, such as `#,##0.00;[Red](#,##0.00)`: ECMA-376, 18.8.31."""

import re
from typing import NamedTuple

ISO_DATE, ISO_TIME = "yyyy-mm-dd", "hh:mm:ss"
# The formats that a file names by number alone. Where the reader's country decides how one
# looks, a date is ISO's and an amount has no currency.
BUILT_IN = {
    1: "0",
    2: "0.00",
    **dict.fromkeys([3, 5, 6], "#,##0"),
    **dict.fromkeys([4, 7, 8], "#,##0.00"),
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: f"{ISO_DATE} hh:mm",
    **dict.fromkeys([37, 38, 41, 42], "#,##0;(#,##0)"),
    **dict.fromkeys([39, 40, 43, 44], "#,##0.00;(#,##0.00)"),
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    # All of these but 14 are East Asian or Thai formats.
    **dict.fromkeys([14, *range(27, 32), 36, *range(50, 59), *range(71, 75), 81], ISO_DATE),
    **dict.fromkeys([*range(32, 36), 75, 76], ISO_TIME),
    77: f"{ISO_DATE} hh:mm",
}

TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)"? | \\(?P<escaped>.) | [_*](?P<padding>.)
    | \[(?P<condition>(?:<[=>]?|>=?|=)\ *-?\d*\.?\d+(?:e[-+]?\d+)?)\]
    | \[(?P<elapsed>h+|m+|s+)\]
    | \[\$(?P<currency>[^-\]]*)(?:-(?P<locale>[^\]]*))?\]
    | \[(?P<color>[^\]]*)\]
    | (?P<general>general) | (?P<ampm>am/pm|a/p) | (?P<exponent>e[-+])
    | (?P<date>y+|m+|d+|h+|s+)
    | (?P<calendar>(?<![a-z])(?:g+e*|e+|bb+|b[12]|a{3,})(?![acf-ln-rt-xz]))
    | /(?:\\?\ )*(?P<denominator>[0#?]+|[1-9]\d*)
    | (?P<digit>[0#?]) | (?P<point>\.) | (?P<comma>,) | (?P<percent>%) | (?P<text>@)
    | (?P<end>;) | (?P<literal>.)
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    # The name of a group in TOKEN.
    kind: str
    text: str


def sections(code: str) -> list[list[Token]]:
    """Tokenize each section between a format's semicolons, dropping colours and padding."""
    found: list[list[Token]] = [[]]
    for match in TOKEN.finditer(code):
        for kind, text in match.groupdict().items():
            if text is None or kind in ("color", "padding"):
                continue
            if kind == "end":
                found.append([])
            elif kind in ("quoted", "escaped", "currency"):
                found[-1].append(Token("literal", text))
            else:
                found[-1].append(Token(kind, text))
    return found


def has(tokens: list[Token], *kinds: str) -> bool:
    return any(token.kind in kinds for token in tokens)
