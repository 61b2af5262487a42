"""Map Word's symbol fonts to Unicode. In Symbol, the m of "10 mg" is a μ."""

from string import ascii_letters

SYMBOL = {
    **dict(zip(ascii_letters, "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
    **dict(zip('"$-@^£¥«¬®°±³´¶·¸¹º»', "∀∃−≅⊥≤∞↔←→°±≥×∂•÷≠≡≈", strict=True)),
    **dict(zip("¢²µÆÇÈÌÎÏÑÒÓÔÕÖ×ÛÞåò", "′″∝∅∩∪⊂∈∉∇®©™∏√⋅⇔⇒∑∫", strict=True)),
    **{same: same for same in "0123456789 !#%&()+,./:;<=>?[]_{|}~"},
}
WINGDINGS = dict(zip(" JLoq¨xýþûü§lnßàçè", " ☺☹☐☐☐☒☒☑✗✓▪●■←→←→", strict=True))
WINGDINGS_2 = dict(zip(" OPQRST£", " ✗✓☒☑☒☒☐", strict=True))
FONTS = {"Symbol": SYMBOL, "Wingdings": WINGDINGS, "Wingdings 2": WINGDINGS_2}
# Word stores a symbol font's codes as they are, or moved to this private range.
PRIVATE = range(0xF000, 0xF100)


def symbol_text(text: str, font: str | None) -> str:
    """Convert text to the characters that its font draws. An unknown one becomes U+FFFD."""
    if not (symbols := FONTS.get(font or "")):
        return text
    codes = (code - PRIVATE.start if code in PRIVATE else code for code in map(ord, text))
    return "".join(symbols.get(chr(code), "\ufffd") if code < 256 else chr(code) for code in codes)
