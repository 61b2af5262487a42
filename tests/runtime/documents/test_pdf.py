"""What a PDF shows is what the model gets, and what cannot be read is said."""

import io
import random

import pypdf
import pytest
from PIL import Image

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.reader import read
from tests.support.documents import HELVETICA, PdfBuilder, docx, line, paragraph, pdf, scan

# Its codes are the glyphs' numbers, and nothing says which letters those are.
UNMAPPED_FONT = (
    "/Type /Font /Subtype /Type0 /BaseFont /X /Encoding /Identity-H /DescendantFonts [<< /Type"
    " /Font /Subtype /CIDFontType2 /BaseFont /X /CIDSystemInfo << /Registry (Adobe) /Ordering"
    " (Identity) /Supplement 0 >> >>]"
)
PHOTO = Image.radial_gradient("L")


def text_of(builder):
    return read(builder.build(), "f.pdf").text


def omissions_of(builder):
    return [(part.message, part.is_minor) for part in read(builder.build(), "f.pdf").omissions]


def annotated(drawing, *annotations, builder=None):
    builder = builder or PdfBuilder()
    references = " ".join(builder.add(f"/Type /Annot {entries}") for entries in annotations)
    return builder.page(drawing, f"/Annots [{references}]")


def widget(entries, x=200, y=716, width=150):
    return f"/Subtype /Widget /Rect [{x} {y} {x + width} {y + 14}] {entries}"


def mapped(builder, *letters):
    """A font that draws these letters, or ligatures, for A, B, C and so on."""
    pairs = (f"<{65 + n:02x}> <{text.encode('utf-16-be').hex()}>" for n, text in enumerate(letters))
    cmap = f"begincmap {len(letters)} beginbfchar {' '.join(pairs)} endbfchar endcmap"
    return f"{HELVETICA} /ToUnicode {builder.add('', cmap.encode())}"


def test_each_value_of_a_form_stands_by_its_label_whatever_the_fields_are_called():
    form = annotated(
        line("Surname") + line("Town", 360) + line("Sum", y=690) + line("Signed on", y=640),
        widget("/FT /Tx /T (f3[0]) /V (1,250.00)", y=686),
        widget("/FT /Tx /T (f2[0]) /V <FEFF0141006F0064017A>", x=400),
        widget("/FT /Tx /T (f1[0]) /V (Lovelace)"),
        widget("/FT /Tx /T (f4[0]) /TU (Date)", x=72, y=620),
    )
    assert text_of(form).splitlines() == [
        "Surname [f1: Lovelace] Town [f2: Łodź]",
        "Sum [f3: 1,250.00]",
        "Signed on [Date: (empty)]",
    ]


def test_a_value_on_a_row_of_dots_stands_within_its_sentence():
    form = annotated(
        line("I, ____________, owe ________ pounds."),
        widget("/FT /Tx /T (a) /V (Ada)", x=82, width=80),
        widget("/FT /Tx /T (b) /V (12)", x=195, width=50),
    )
    assert text_of(form) == "I, [a: Ada] ____________, owe [b: 12] ________ pounds."


@pytest.mark.parametrize(
    ("entries", "shown"),
    [
        ("/FT /Btn /V /Yes", "[n: checked]"),
        ("/FT /Btn /V /Off", "[n: not checked]"),
        ("/FT /Btn", "[n: not checked]"),
        ("/FT /Btn /AS /Yes /AP << /N << /Yes null /Off null >> >>", "[n: checked]"),
        ("/FT /Btn /Ff 32768 /V /Post", "[n: Post]"),
        ("/FT /Ch /V (fr) /Opt [[(de) (Germany)] [(fr) (France)]]", "[n: France]"),
        ("/FT /Ch /V [(a) (c)] /Opt [(a) (b) (c)]", "[n: a, c]"),
        ("/FT /Tx /RV (<body><p>R&amp;D</p></body>)", "[n: R&D]"),
        ("/FT /Tx /V (one\\rtwo)", "[n: one\ntwo]"),
        ("/FT /Tx /V <EFBBBF5A6FC3AB>", "[n: Zoë]"),
        ("/FT /Tx /Ff 8192 /V (secret)", "[n: (hidden)]"),
        ("/FT /Sig", "[n: not signed]"),
        ("/FT /Tx /F 2 /V (unseen)", ""),
        ("/FT /Btn /Ff 65536", ""),
    ],
)
def test_every_kind_of_field_is_read_without_an_appearance(entries, shown):
    assert (
        text_of(annotated(line("Label"), widget(f"/T (n) {entries}"))) == f"Label {shown}".strip()
    )


def test_a_radio_button_stands_before_its_label_and_takes_its_groups_value():
    builder = PdfBuilder()
    group, face = builder.add("/FT /Btn /Ff 32768 /T (Pay) /V /Card"), builder.add("", b"")
    buttons = [
        widget(f"/Parent {group} /AP << /N << /{state} {face} /Off {face} >> >>", x, width=12)
        for state, x in [("Cash", 72), ("Card", 172)]
    ]
    form = annotated(line("In cash", 90) + line("By card", 190), *buttons, builder=builder)
    assert text_of(form) == "[Pay, Cash: not checked] In cash [Pay, Card: checked] By card"


def test_a_value_that_is_only_drawn_is_read():
    builder = PdfBuilder()
    entries = f"/Subtype /Form /BBox [0 0 99 14] /Resources << /Font << /F << {HELVETICA} >> >> >>"
    face = builder.add(entries, line("Ada", 2, 2).encode())
    form = annotated(line("Name"), widget(f"/FT /Tx /T (n) /AP << /N {face} >>"), builder=builder)
    assert text_of(form) == "Name [n: Ada]"


def encrypted(data, password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(copy := io.BytesIO())
    return copy.getvalue()


def test_a_form_that_is_only_protected_from_changes_is_read_and_a_locked_one_is_refused():
    form = annotated(line("Name"), widget("/FT /Tx /T (n) /V (Ada)")).build()
    assert read(encrypted(form, ""), "f.pdf").text == "Name [n: Ada]"
    with pytest.raises(InvalidRequest, match="locked with a password"):
        read(encrypted(form, "x"), "f.pdf")


@pytest.mark.parametrize("flag", ["/NeedsRendering true", ""])
def test_a_form_that_exists_only_as_xfa_is_refused(flag):
    builder = PdfBuilder().page(line("Please wait..."))
    builder.catalog = f"{flag} /AcroForm << /Fields [] /XFA {builder.add('', b'<xdp/>')} >>"
    with pytest.raises(InvalidRequest, match=r"XFA form.*print it"):
        text_of(builder)


def test_comments_are_placed_beside_their_text():
    page = annotated(
        line("Rent is 900") + line("Pets are allowed", y=690) + line("Name", y=660),
        "/Subtype /Text /Rect [300 716 314 730] /T (Bo) /Contents (It is 950 now)",
        "/Subtype /StrikeOut /Rect [72 686 200 702]",
        "/Subtype /FreeText /Rect [120 656 220 672] /Contents (Ada)",
        "/Subtype /Popup /Rect [0 0 9 9] /Contents (It is 950 now)",
    )
    assert text_of(page).splitlines() == [
        "Rent is 900 [comment by Bo: It is 950 now]",
        'Pets are allowed [struck out: "Pets are allowed"]',
        "Name [written: Ada]",
    ]


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [("Order AB-", "1234 is late", "Order AB-1234 is late"), ("well-", "known", "well-\nknown")],
)
def test_a_hyphen_at_the_end_of_a_line_is_kept(first, second, text):
    assert text_of(PdfBuilder().page(line(first) + line(second, y=706))) == text


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotated_page_keeps_all_its_text(degrees):
    sideways = "BT /F 12 Tf 0 1 -1 0 40 300 Tm (Margin) Tj ET"
    drawing = line("Top", 560, 770) + line("Foot", 20, 20) + sideways
    words = text_of(PdfBuilder().page(drawing, f"/Rotate {degrees}")).split()
    assert sorted(words) == ["Foot", "Margin", "Top"]


def test_what_is_cropped_away_is_left_out_but_a_line_that_runs_over_the_edge_is_whole():
    drawing = line("This line runs over the edge") + line("Cropped", y=100)
    page = PdfBuilder().page(drawing, "/CropBox [0 400 120 792]")
    assert text_of(page) == "This line runs over the edge"


@pytest.mark.parametrize(
    ("letters", "drawn", "text"),
    [
        (["o", "ﬃ", "c", "e", "😀"], "ABCDE", "office😀"),
        ("שלוםעהי", "Zo DBCE DCBA zo", "Zo שלום עולם zo"),
        (["د", "و", "لا", "ر"], "DCBA", "دولار"),
        (["د", "و", "\ufefb", "ر"], "DCBA", "دولار"),
        ("שלוםעהי", "DBCE XY-12 DCBA DCBA", "שלום שלום XY-12 עולם"),
    ],
)
def test_ligatures_and_right_to_left_text_are_read_as_typed(letters, drawn, text):
    builder = PdfBuilder()
    assert text_of(builder.page(line(drawn), font=mapped(builder, *letters))) == text


def test_text_in_a_font_with_no_unicode_map_is_reported_as_unreadable():
    glyphs = "".join(f"{ord(letter) - 29:04x}" for letter in "The total is 1,250")
    builder = PdfBuilder().page(f"BT /F 12 Tf 72 720 Td <{glyphs}> Tj ET", font=UNMAPPED_FONT)
    with pytest.raises(InvalidRequest, match=r"do not say what letters.*OCR"):
        text_of(builder)
    assert text_of(builder.page(line("Fine"))) == (
        "[page 1]\n[Text on this page could not be read.]\n\n[page 2]\nFine"
    )
    assert [is_minor for _, is_minor in omissions_of(builder)] == [False]


@pytest.mark.parametrize(
    "stamp", ["", "2", "Case 1:20-cv-01234-ABC Document 12 Filed 01/02/20 Page 2 of 30"]
)
@pytest.mark.parametrize("degrees", [0, 2, 90])
def test_one_scan_in_a_long_document_is_found_even_under_a_stamp(stamp, degrees):
    builder = PdfBuilder().page(line("Typed"))
    builder.page(line(stamp, y=20), image=scan().rotate(degrees, fillcolor=240))
    for _ in range(28):
        builder.page(line("Typed"))
    assert omissions_of(builder) == [("f.pdf has a scan with no text on page 2 of 30", False)]
    assert f"[page 2]\n[This page is a scan, which was not read.]\n{stamp}" in text_of(builder)


def test_a_scan_that_ocr_has_read_is_text():
    words = "The tenant shall pay the rent on the first day of each month."
    layer = "".join(line(words, 70, 706 - 18.7 * row, 14) for row in range(6))
    assert omissions_of(PdfBuilder().page(f"3 Tr {layer}", image=scan(lines=6))) == []


def test_blank_pages_are_not_scans():
    builder = PdfBuilder().page(line("Typed")).page().page(line("3", y=20))
    builder.page("72 750 468 1 re f").page(image=Image.new("L", (85, 110), 252))
    assert (text_of(builder), omissions_of(builder)) == ("[page 1]\nTyped\n\n[page 3]\n3", [])


def test_a_page_written_with_a_pen_is_not_blank():
    pen = "/Subtype /Ink /Rect [0 0 300 300] /C [0 0 0] /InkList [[9 9 99 199 199 9]]"
    builder = annotated("", pen).page(line("Typed"))
    assert omissions_of(builder) == [("f.pdf has a picture with no text on page 1 of 2", False)]


@pytest.mark.parametrize(
    ("pages", "is_minor"),
    [("PTTTT", True), ("PTTTTTTPTT", True), ("PT", False), ("TTPTT", False), ("TTPPTTTTTT", False)],
)
def test_a_cover_and_a_few_figures_are_minor_but_more_images_are_not(pages, is_minor):
    builder = PdfBuilder()
    for page in pages:
        builder.page(line("7", y=20), image=PHOTO) if page == "P" else builder.page(line("Typed"))
    assert [minor for _, minor in omissions_of(builder)] == [is_minor]
    assert text_of(builder).count("has a picture, which was not read") == pages.count("P")


def test_a_slides_background_is_no_omission():
    assert omissions_of(PdfBuilder().page(line("Results", points=40), image=PHOTO)) == []


def test_the_files_of_a_portfolio_are_read_and_one_that_cannot_be_is_named():
    builder = PdfBuilder().page(line("Open this in Acrobat"))
    files = {"a.pdf": pdf("First"), "b.docx": docx(paragraph("Second")), "c.pdf": pdf("")}
    names = (
        f"({name}) << /F ({name}) /EF << /F {builder.add('', data)} >> >>"
        for name, data in files.items()
    )
    builder.catalog = (
        f"/Collection << >> /Names << /EmbeddedFiles << /Names [{' '.join(names)}] >> >>"
    )
    assert "[attached file: a.pdf]\nFirst" in text_of(builder) and "Second" in text_of(builder)
    assert omissions_of(builder) == [
        ("in f.pdf, c.pdf has no text, so it is probably a scan", False)
    ]


def test_a_truncated_file_gives_all_of_its_text_or_is_refused():
    form = annotated(line("Name"), widget("/FT /Tx /T (n)")).page(line("End")).build()
    # Filling a form in adds to the file's end, so without that it is a whole, blank form.
    writer = pypdf.PdfWriter(io.BytesIO(form), incremental=True)
    field = writer.pages[0]["/Annots"][0].get_object()
    field[pypdf.generic.NameObject("/V")] = pypdf.generic.TextStringObject("Ada")
    writer.write(copy := io.BytesIO())
    filled, rng = copy.getvalue(), random.Random(1)
    whole = read(filled, "f.pdf").text
    assert "[n: Ada]" in whole
    first_end, update = form.rindex(b"trailer"), filled.index(b" obj", len(form)) + 4
    for length in rng.sample([*range(first_end), *range(update, len(filled))], 300):
        try:
            assert read(filled[:length], "f.pdf").text == whole, length
        except InvalidRequest as error:
            assert "damaged" in error.message


def test_a_value_keeps_its_column_beside_empty_cells():
    header = line("Date") + line("Paid out", 200) + line("Paid in", 350)
    # Numbers stand on the right of their columns, and the headings on the left.
    rows = line("3 Jan", y=700) + line("25", 290, 700) + line("4 Jan", y=680) + line("9", 440, 680)
    assert text_of(PdfBuilder().page(header + rows)).split("\n") == [
        "| Date | Paid out | Paid in |",
        "| 3 Jan | 25 | |",
        "| 4 Jan | | 9 |",
    ]


def test_a_superscript_digit_is_not_part_of_the_number():
    power = "BT /F 12 Tf 72 720 Td (5 x 10) Tj /F 8 Tf 4 Ts (6) Tj ET"
    assert text_of(PdfBuilder().page(power)) == "5 x 10^(6)"


@pytest.mark.parametrize(
    ("stroke", "text"),
    [
        ("72 723.5 m 85.3 723.5 l S", "[struck out: 30]60 days"),
        ("72 718 m 85.3 718 l S", "3060 days"),
        ("20 723.5 m 500 723.5 l S", "3060 days"),
    ],
    ids=["through", "underline", "grid"],
)
def test_struck_text_is_marked(stroke, text):
    assert text_of(PdfBuilder().page(line("3060 days") + stroke)) == text


def test_a_box_that_is_ticked_in_the_drawing_is_read():
    boxes = "72 719 10 10 re S 72 699 10 10 re S 72 699 m 82 709 l S 72 709 m 82 699 l S "
    page = PdfBuilder().page(boxes + line("Yes", 86) + line("No", 86, 700))
    assert text_of(page) == "☐ Yes\n☒ No"


def test_a_scan_under_a_heading_is_not_dropped():
    heading = line("Exhibit A: the signed addendum to the lease", y=760)
    builder = PdfBuilder().page(heading, image=scan(), image_scale=0.65)
    assert omissions_of(builder) == [("f.pdf has a picture with no text on page 1 of 1", False)]
