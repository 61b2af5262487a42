"""Read the XML parts of a docx or xlsx archive, and the relationships between them."""

import posixpath
from collections.abc import Iterator
from functools import cache
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile


class Relationship(NamedTuple):
    # The last word of its type, such as "footnotes".
    kind: str
    # The path of a part, or an address outside the file.
    target: str


class Package:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._members = {_normalize_path(member).lower(): member for member in archive.namelist()}

    def __contains__(self, path: str) -> bool:
        return path.lower() in self._members

    def open(self, path: str) -> IO[bytes]:
        return self._archive.open(self._members[path.lower()])

    def stream(self, path: str) -> Iterator[Element]:
        """Yield each element of a large part as it ends, with its namespace."""
        with self.open(path) as file:
            for _, element in ElementTree.iterparse(file):
                yield element

    def xml(self, path: str) -> Element:
        """Parse a part and strip its namespaces, which differ between Strict and Transitional."""
        with self.open(path) as file:
            root = ElementTree.parse(file).getroot()
        for element in root.iter():
            element.tag = local_name(element.tag)
            if element.attrib:
                element.attrib = {_attribute_name(name): value for name, value in element.items()}
        return root

    def relationships(self, path: str) -> dict[str, Relationship]:
        """Map ids to the parts that a part refers to. An empty path means the whole package."""
        folder, name = posixpath.split(path)
        if (listing := posixpath.join(folder, "_rels", f"{name}.rels")) not in self:
            return {}
        found = {}
        for entry in self.xml(listing):
            target = entry.get("Target", "")
            if entry.get("TargetMode") != "External":
                target = _normalize_path(posixpath.join(folder, target.replace("\\", "/")))
            found[entry.attrib["Id"]] = Relationship(
                posixpath.basename(entry.attrib["Type"]), target
            )
        return found

    def related(self, path: str, kind: str) -> Iterator[str]:
        """Yield the paths of the parts of this kind that a part refers to."""
        links = self.relationships(path).values()
        return (link.target for link in links if link.kind == kind and link.target in self)


def value(element: Element | None, path: str) -> str | None:
    """Get the `val` of the element at this path, where Word stores nearly every property."""
    found = None if element is None else element.find(path)
    return None if found is None else found.get("val", "")


def is_on(setting: str | None) -> bool:
    return setting not in (None, "0", "false", "off")


def drawing_lines(drawing: Element) -> Iterator[str]:
    """Yield the paragraphs of a text box, a chart or a diagram."""
    return ("".join(text.text or "" for text in line.iter("t")) for line in drawing.iter("p"))


@cache
def local_name(name: str) -> str:
    return name.rpartition("}")[2]


def _attribute_name(name: str) -> str:
    """Strip an attribute's namespace. `r:` stays, since a bare `id` has other meanings."""
    return f"r:{local_name(name)}" if "/relationships}" in name else local_name(name)


def _normalize_path(path: str) -> str:
    return posixpath.normpath("/" + unquote(path).replace("\\", "/")).lstrip("/")
