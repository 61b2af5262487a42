"""A Word file is read as Word shows it."""

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.reader import read
from tests.support.documents import docx, paragraph, run, workbook

INCH = 914_400


def lines_of(*blocks, **parts):
    text = read(docx("".join(blocks), **parts), "f.docx").text
    return [line for line in text.splitlines() if line]


def omissions_of(*blocks, **parts):
    omissions = read(docx("".join(blocks), **parts), "f.docx").omissions
    return [(part.message, part.is_minor) for part in omissions]


def level(depth, style, label, extra=""):
    return (
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{style}"/>'
        f'<w:lvlText w:val="{label}"/>{extra}</w:lvl>'
    )


def numbering(*levels, overrides=("",)):
    """One definition, and a list of it for each override, from 1."""
    lists = (
        f'<w:num w:numId="{number}"><w:abstractNumId w:val="0"/>{override}</w:num>'
        for number, override in enumerate(overrides, 1)
    )
    return f'<w:abstractNum w:abstractNumId="0">{"".join(levels)}</w:abstractNum>{"".join(lists)}'


def item(depth, number=1, extra=""):
    place = f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{number}"/></w:numPr>'
    return paragraph("x", properties=place + extra)


def table(*rows):
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"


def cell(text, properties="", after=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(text)}{after}</w:tc>"


def field(instruction, result="", form=""):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{form}</w:ffData></w:fldChar></w:r>'
        f"<w:r><w:instrText>{instruction}</w:instrText></w:r>"
        f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{run(result)}'
        '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


def image(width_inches, height_inches):
    extent = f'<extent cx="{width_inches * INCH}" cy="{height_inches * INCH}"/>'
    return f"<w:r><w:drawing><inline>{extent}<blip/></inline></w:drawing></w:r>"


def test_clauses_have_the_numbers_that_word_shows():
    levels = [
        level(0, "upperRoman", "Article %1"),
        level(1, "decimal", "%1.%2", "<w:isLgl/>"),
        level(2, "lowerLetter", "(%3)"),
        level(3, "bullet", "\uf0b7"),
    ]
    items = map(item, [0, 1, 2, 2, 3, 1, 2, 0, 0, 0, 1])
    labels = [line.strip()[:-2] for line in lines_of(*items, numbering=numbering(*levels))]
    assert labels == [
        *["Article I", "1.1", "(a)", "(b)", "-", "1.2", "(a)"],
        *["Article II", "Article III", "Article IV", "4.1"],
    ]


def test_a_list_counts_on_unless_it_is_restarted_and_a_deleted_item_is_not_counted():
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
    lists = numbering(level(0, "decimal", "%1."), overrides=["", "", restart])
    deleted = item(0, extra="<w:rPr><w:del/></w:rPr>").replace(run("x"), "")
    items = item(0), deleted, item(0, 2), item(0, 3), item(0, 3), item(0, 0)
    assert lines_of(*items, numbering=lists) == ["1. x", "2. x", "7. x", "8. x", "x"]


def test_a_heading_takes_its_level_and_number_from_its_style():
    styles = (
        '<w:style w:styleId="Kop"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr>'
        '<w:outlineLvl w:val="1"/></w:pPr></w:style>'
        '<w:style w:styleId="Mine"><w:basedOn w:val="Kop"/></w:style>'
    )
    heading = paragraph("Rent", properties='<w:pStyle w:val="Mine"/>')
    lists = numbering(level(0, "decimal", "§ %1"))
    assert lines_of(heading, heading, styles=styles, numbering=lists) == [
        "## § 1 Rent",
        "## § 2 Rent",
    ]


def test_merged_and_nested_cells_keep_their_columns():
    rows = [
        cell("Sales", '<w:gridSpan w:val="2"/>') + cell("Sum"),
        cell("North", '<w:vMerge w:val="restart"/>') + cell("May") + cell("1|2"),
        "<w:trPr><w:del/></w:trPr>" + cell("Deleted"),
        cell("", "<w:vMerge/>")
        + f"<w:sdt><w:sdtContent>{cell('June')}</w:sdtContent></w:sdt>"
        + cell("of", after=table(cell("3") + cell("4"))),
    ]
    assert lines_of(table(*rows)) == [
        "| Sales |  | Sum |",
        r"| North | May | 1\|2 |",
        r"| North | June | of<br>\| 3 \| 4 \| |",
    ]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (
            f"<w:del><w:r><w:delText>9</w:delText><w:tab/></w:r></w:del><w:ins>{run('5')}</w:ins>",
            "5",
        ),
        (f"<w:moveFrom>{run('a')}</w:moveFrom>{run('b')}<w:moveTo>{run('a')}</w:moveTo>", "ba"),
        (f'<w:hyperlink r:id="link">{run("here")}</w:hyperlink>', "here <https://a.test/b>"),
        (field('HYPERLINK "https://a.test"', "here"), "here <https://a.test>"),
        (field("REF _Ref1 \\r", "4.2"), "4.2"),
        (f'<w:fldSimple w:instr="DATE">{run("1 May")}</w:fldSimple>', "1 May"),
        (
            field(
                "FORMCHECKBOX", form='<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'
            ),
            "☒",
        ),
        (field("FORMCHECKBOX", form='<w:checkBox><w:default w:val="0"/></w:checkBox>'), "☐"),
        (
            field(
                "FORMDROPDOWN",
                form='<w:ddList><w:result w:val="1"/><w:listEntry w:val="No"/>'
                '<w:listEntry w:val="Yes"/></w:ddList>',
            ),
            "Yes",
        ),
        (f"<w:sdt><w:sdtContent>{run('☒')}</w:sdtContent></w:sdt>", "☒"),
        (
            f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Name')}</w:sdtContent></w:sdt>",
            "[not filled in: Name]",
        ),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
        (run("5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"), "5 μg"),
        (run("10") + run("6", '<w:vertAlign w:val="superscript"/>'), "10^(6)"),
        (run("1") + run("st", '<w:vertAlign w:val="superscript"/>'), "1st"),
        (run("90", "<w:strike/>") + run("0", "<w:strike/>") + run(" 950"), "[struck out: 900] 950"),
        (
            "<w:r><w:t>AB</w:t><w:noBreakHyphen/><w:t>1</w:t><w:softHyphen/><w:tab/><w:t>2</w:t></w:r>",
            "AB-1\t2",
        ),
        (
            "<m:oMath><m:f><m:num><m:t>1</m:t></m:num><m:den><m:rad><m:deg/><m:e><m:sSup><m:e>"
            "<m:t>x</m:t></m:e><m:sup><m:t>2</m:t></m:sup></m:sSup></m:e></m:rad></m:den></m:f></m:oMath>",
            "(1)/(sqrt(x^(2)))",
        ),
    ],
)
def test_inline_content_is_read_as_shown(content, text):
    assert lines_of(paragraph(content), links={"link": "https://a.test/b"}) == [text]


def test_a_text_box_is_read_once():
    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    both = (
        f"<Choice><w:drawing>{box}</w:drawing></Choice><Fallback><w:pict>{box}</w:pict></Fallback>"
    )
    content = f"<w:r><AlternateContent>{both}</AlternateContent></w:r>"
    assert lines_of(paragraph("Before", content, "After")) == ["Before", "Boxed", "After"]


def test_notes_comments_headers_and_footers_are_read_if_they_are_shown():
    def notes(kind, **texts):
        return "".join(f'<w:{kind} w:id="{n}">{paragraph(t)}</w:{kind}>' for n, t in texts.items())

    marks = [("footnote", "b"), ("footnote", "a"), ("endnote", "a"), ("comment", "a")]
    references = (f'<w:r><w:{kind}Reference w:id="{key}"/></w:r>' for kind, key in marks)
    section = (
        '<w:sectPr><w:headerReference w:type="default" r:id="header"/>'
        '<w:headerReference w:type="first" r:id="unused"/>'
        '<w:footerReference w:type="default" r:id="footer"/></w:sectPr>'
    )
    assert lines_of(
        paragraph("Body", *references, properties=section),
        section,
        footnotes=notes("footnote", a="Second", b="First", c="Unused"),
        endnotes=notes("endnote", a="Last"),
        comments=notes("comment", a="Why?").replace("w:id", 'w:author="Bo" w:id'),
        header=paragraph("Draft"),
        unused=paragraph("Old"),
        footer=paragraph("Acme"),
    ) == [
        "[header] Draft",
        "Body[footnote 1][footnote 2][endnote i][comment 1]",
        *["[footnote 1] First", "[footnote 2] Second", "[endnote i] Last", "[comment 1] Bo: Why?"],
        "[footer] Acme",
    ]


def test_hidden_text_is_left_out_and_reported():
    styles = '<w:style w:styleId="Key"><w:rPr><w:vanish/></w:rPr></w:style>'
    shown = run("c", '<w:vanish w:val="0"/>')
    blocks = [
        paragraph("a", run("b", "<w:vanish/>")),
        paragraph("answer", shown, properties='<w:pStyle w:val="Key"/>'),
    ]
    assert lines_of(*blocks, styles=styles) == ["a", "c"]
    assert omissions_of(*blocks, styles=styles) == [
        ("f.docx has hidden text, which is left out", True)
    ]


def test_a_charts_values_and_an_embedded_workbook_are_read():
    points = '<cat><pt idx="0"><v>May</v></pt></cat><val><pt idx="0"><v>12</v></pt></val>'
    chart = '<w:r><w:drawing><chart r:id="chart"/></w:drawing></w:r>'
    book = '<w:r><w:object><OLEObject r:id="b.xlsx"/></w:object></w:r>'
    lines = lines_of(
        paragraph(chart, book),
        chart=f"<ser><tx><v>Sales</v></tx>{points}</ser>",
        files={"b.xlsx": workbook(Costs=[["June", 34]])},
    )
    assert lines[0] == "[chart: Sales: May = 12]" and "June,34" in lines


def test_a_web_page_within_the_file_is_an_omission():
    blocks = paragraph("Report"), '<w:altChunk r:id="page.mht"/>'
    assert omissions_of(*blocks, files={"page.mht": "<p>Sum</p>"}) == [
        ("f.docx has an embedded object (page.mht) that cannot be read", False)
    ]


def test_a_file_of_images_is_refused_and_a_page_sized_one_among_text_is_an_omission():
    with pytest.raises(InvalidRequest, match="only pictures"):
        lines_of(paragraph(image(6, 9)), paragraph(image(1, 1)))
    assert lines_of(paragraph("Logo ", image(2, 2))) == ["Logo [picture]"]
    assert omissions_of(paragraph("Logo", image(2, 2))) == []
    for text, is_minor in ("Signed copy", False), ("A long book. " * 2000, True):
        assert [minor for _, minor in omissions_of(paragraph(text, image(6, 9)))] == [is_minor]


def test_a_number_that_stands_alone_is_kept_and_a_merged_amount_counts_once():
    number = paragraph(properties='<w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr>')
    rows = [
        f"<w:tc>{number}</w:tc>" + cell("300", '<w:vMerge w:val="restart"/>'),
        f"<w:tc>{number}</w:tc>" + cell("", "<w:vMerge/>"),
    ]
    lines = lines_of(table(*rows), numbering=numbering(level(0, "decimal", "REQ-%1")))
    assert lines == ["| REQ-1 | 300 |", "| REQ-2 | [already counted] |"]
