"""Small PDFs, Word files and workbooks, made for a test."""

import io
import zipfile
import zlib

import openpyxl
from PIL import Image, ImageDraw

HELVETICA = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"


class PdfBuilder:
    """A PDF, put together from the source of its objects."""

    def __init__(self):
        self.objects, self.pages, self.catalog = [None, None], [], ""

    def add(self, entries, stream=None):
        """Add a dictionary, or a stream with those entries, and return its reference."""
        if stream is None:
            self.objects.append(f"<< {entries} >>")
        else:
            packed = zlib.compress(stream).decode("latin-1")
            entries += f" /Filter /FlateDecode /Length {len(packed)}"
            self.objects.append(f"<< {entries} >>\nstream\n{packed}\nendstream")
        return f"{len(self.objects)} 0 R"

    def page(self, drawing="", entries="", font=HELVETICA, image=None, image_scale=1):
        """A page whose font is /F. A grey image fills it, under the drawing."""
        resources = f"/Font << /F << {font} >> >>"
        if image:
            sizes = f"/Width {image.width} /Height {image.height} /BitsPerComponent 8"
            pixels = self.add(f"/Subtype /Image /ColorSpace /DeviceGray {sizes}", image.tobytes())
            resources += f" /XObject << /I {pixels} >>"
            drawing = f"q {612 * image_scale} 0 0 {792 * image_scale} 0 0 cm /I Do Q {drawing}"
        contents = self.add("", drawing.encode("cp1252"))
        entries += f" /MediaBox [0 0 612 792] /Resources << {resources} >> /Contents {contents}"
        self.pages.append(self.add(f"/Type /Page /Parent 2 0 R {entries}"))
        return self

    def build(self):
        self.objects[0] = f"<< /Type /Catalog /Pages 2 0 R {self.catalog} >>"
        kids = " ".join(self.pages)
        self.objects[1] = f"<< /Type /Pages /Kids [{kids}] /Count {len(self.pages)} >>"
        size = len(self.objects) + 1
        body, index = "%PDF-1.7\n", f"xref\n0 {size}\n0000000000 65535 f \n"
        for number, content in enumerate(self.objects, 1):
            index += f"{len(body):010} 00000 n \n"
            body += f"{number} 0 obj\n{content}\nendobj\n"
        end = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
        return (body + index + end).encode("latin-1")


def line(text, x=72, y=720, points=12):
    return f"BT /F {points} Tf {x} {y} Td ({text}) Tj ET "


def scan(lines=20):
    """A grey image of a typed page."""
    image = Image.new("L", (850, 1100), 240)
    for row in range(lines):
        words = "The tenant shall pay the rent on the first day of each month."
        ImageDraw.Draw(image).text((100, 100 + 26 * row), words, fill=20, font_size=18)
    return image


def pdf(*pages):
    """A PDF with a line of text on each page. An empty text makes a scanned page."""
    builder = PdfBuilder()
    for text in pages:
        builder.page(line(text)) if text else builder.page(image=scan())
    return builder.build()


def archive(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return data.getvalue()


def docx(body, links=None, files=None, **parts):
    """A Word file from the XML within its body, and within other parts such as `styles`.

    A part's name is also its relationship's id, as are the keys of `links` and `files`.
    """
    namespaces = (
        'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
        f' xmlns:r="{OFFICE}/relationships" xmlns:m="{OFFICE}/math"'
    )

    def listing(entries):
        tags = (
            f'<Relationship Id="{key}" Type="{OFFICE}/relationships/{key}" {target}/>'
            for key, target in entries.items()
        )
        return f"<Relationships>{''.join(tags)}</Relationships>"

    related = {name: f'Target="{name}.xml"' for name in parts}
    related |= {name: f'Target="{name}"' for name in files or {}}
    related |= {key: f'Target="{url}" TargetMode="External"' for key, url in (links or {}).items()}
    parts["document"] = f"<w:body>{body}</w:body>"
    return archive(
        {
            "_rels/.rels": listing({"officeDocument": 'Target="word/document.xml"'}),
            "word/_rels/document.xml.rels": listing(related),
            **{f"word/{n}.xml": f"<w:{n} {namespaces}>{xml}</w:{n}>" for n, xml in parts.items()},
            **{f"word/{name}": data for name, data in (files or {}).items()},
        }
    )


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(*content, properties=""):
    """A paragraph of XML and plain texts."""
    runs = (item if item.startswith("<") else run(item) for item in content)
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(runs)}</w:p>"


def workbook(**sheets):
    """An xlsx file with these sheets, each a list of rows."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()
