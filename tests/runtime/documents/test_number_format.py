"""Values as Excel's number formats show them."""

import datetime
import random
from decimal import Decimal

import pytest

from fireside.runtime.documents.spreadsheet.number_format import NumberFormat

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"
# Wednesday 15 March 2023, 18:05:09.
MOMENT = 45000 + (18 * 3600 + 5 * 60 + 9) / 86_400


def shown(code, value, is_1904=False):
    return NumberFormat(code, is_1904).number(value)


@pytest.mark.parametrize(
    ("code", "value", "text"),
    [
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 12.0, "12"),
        ("General", -0.0, "0"),
        ("General", 0.00001, "0.00001"),
        ("General", 4006381333931123.0, "4006381333931123"),
        ("General", 1.23456789012345e18, "1234567890123450000"),
        ("General", 12345678901234567891, "12345678901234567891"),
        ("General", 6.02e23, "6.02E+23"),
        ('General" m"', -1.25, "-1.25 m"),
        ("@", 4006381333931.0, "4006381333931"),
        ("0.00%", 0.125, "12.50%"),
        ("0%", 0.285, "29%"),
        ('0"%"', 12, "12%"),
        ("0.00", 1.005, "1.01"),
        ("0.00", -0.001, "0.00"),
        ("0.00", 1e30, "1" + "0" * 30 + ".00"),
        ("0.0#", 2, "2.0"),
        (".00", 12.5, "12.50"),
        ("00000", 2134, "02134"),
        ("000\\.000\\-00", 1234567, "012.345-67"),
        ('"INV-"0000', 12, "INV-0012"),
        ("0.0 days", 1.25, "1.3 days"),
        (PHONE, 2125551234, "(212) 555-1234"),
        (PHONE, 5551234, "555-1234"),
        ("#,##0", -1234567.5, "-1,234,568"),
        ('#,##0.0,,"M"', 1234567890, "1,234.6M"),
        ("#,##0.00\\ [$€-407]", 1234.5, "1,234.50 €"),
        ("[$-409]#,##0", 1234, "1,234"),
        ('"$"#,##0', -5, "-$5"),
        (ACCOUNTING, -5, "$(5.00)"),
        (ACCOUNTING, 0, "$-"),
        ("0;[Red]0", -5, "-5"),
        ('0" Cr";0" Dr"', -5, "5 Dr"),
        ("0;-0;", 0, ""),
        ("0.00;@", -3, "-3.00"),
        ('[>=1000]0.0,"K";0', -3, "-3"),
        ('[<0]"minus "0;0', -3, "minus 3"),
        ('[=1]"Yes";[=0]"No";General', 0, "No"),
        ('[=1]"Yes";[=0]"No"', 2, "2"),
        ("0.00E+00", 99999, "1.00E+05"),
        ("##0.0E+0", 0.012345, "12.3E-3"),
        ("# ?/?", -1.75, "-1 3/4"),
        ("# ?/?", 0, "0"),
        ('# ?? / 16" in"', 2.5, "2 8/16 in"),
        ("?/?", 1.5, "3/2"),
        ("dd/mm/yyyy hh:mm", MOMENT, "15/03/2023 18:05"),
        ("DD.MM.YY", MOMENT, "15.03.23"),
        ("[$-409]dddd, mmmm d;@", MOMENT, "Wednesday, March 15"),
        ("[$-1010409]ddd mmm-yy", MOMENT, "Wed Mar-23"),
        ('yyyy"年"m"月"d"日"', MOMENT, "2023年3月15日"),
        ("h:mm:ss AM/PM", MOMENT, "6:05:09 PM"),
        ("h:mm", 0.4374, "10:29"),
        ("mm:ss.0", 0.00123, "01:46.3"),
        ("yyyy-mm-dd hh:mm:ss", 45000.9999999, "2023-03-16 00:00:00"),
        ("[h]:mm", 1.5, "36:00"),
        ("[h]:mm", -0.0625, "-1:30"),
        ("yyyy-mm-dd", 59, "1900-02-28"),
        ("yyyy-mm-dd", 60, "1900-02-29"),
        ("yyyy-mm-dd", -1, "1899-12-29"),
        ("yyyy-mm-dd", 20240201, "20240201"),
        # The reader's own settings, another language, and other calendars.
        ("[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", MOMENT, "2023-03-15"),
        ("[$-x-systime]h:mm:ss AM/PM", MOMENT, "18:05:09"),
        ("[$-407]d. mmmm yyyy", MOMENT, "2023-03-15"),
        ("[$-407]mmmm yyyy", MOMENT, "2023-03"),
        ('[$-411]ggge"年"m"月"d"日"', MOMENT, "2023-03-15"),
        ("[$-1070000]d/m/yy", MOMENT, "2023-03-15"),
    ],
)
def test_a_number_is_shown_by_its_format(code, value, text):
    assert shown(code, value) == text


def test_text_is_changed_by_a_section_for_text_alone():
    assert NumberFormat("0.00", False).text("007") == "007"
    assert NumberFormat('0;-0;0;"Dr "@', False).text("Who") == "Dr Who"
    assert NumberFormat(ACCOUNTING, False).text("Total") == "Total"
    assert NumberFormat(ACCOUNTING, False).text("  indented") == "  indented"


def test_numbers_and_dates_agree_with_pythons_own_formats():
    rng = random.Random(1)
    for _ in range(500):
        places = rng.randrange(1, 5)
        number = Decimal(rng.randrange(-(10**12), 10**12)).scaleb(-places)
        assert shown(f"#,##0.{'0' * places}", float(number)) == f"{number:,}"
        seconds = rng.randrange(61 * 86_400, 10**10)
        for is_1904, epoch in (False, (1899, 12, 30)), (True, (1904, 1, 1)):
            moment = datetime.datetime(*epoch) + datetime.timedelta(seconds=seconds)
            text = shown("ddd dd mmm yyyy hh:mm:ss AM/PM", seconds / 86_400, is_1904)
            assert text == f"{moment:%a %d %b %Y %I:%M:%S %p}"


def test_no_format_code_raises_for_any_number():
    pieces = [*'0#?.,%;/@"\\_*[] -5', "E+", "[>1]", "[h]", "[$-407]", "General", *"ymdhse", "A/P"]
    rng = random.Random(2)
    for _ in range(3000):
        code = "".join(rng.choices(pieces, k=rng.randrange(9)))
        for value in 0, -1.5, 1e-300, 45000.5, 1e300:
            assert isinstance(shown(code, value), str), code
