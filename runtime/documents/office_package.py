"""The parts of a docx or xlsx file, a ZIP archive of XML, and how they refer to each other."""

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
        self._members = {_normal(member).lower(): member for member in archive.namelist()}

    def __contains__(self, path: str) -> bool:
        return path.lower() in self._members

    def open(self, path: str) -> IO[bytes]:
        return self._archive.open(self._members[path.lower()])

    def stream(self, path: str) -> Iterator[Element]:
        """Each element of a large part as it ends, with its namespace."""
        with self.open(path) as file:
            for _, element in ElementTree.iterparse(file):
                yield element

    def xml(self, path: str) -> Element:
        """A part's tree, without namespaces, which differ between the standard's two forms."""
        with self.open(path) as file:
            root = ElementTree.parse(file).getroot()
        for element in root.iter():
            element.tag = local_name(element.tag)
            if element.attrib:
                element.attrib = {_attribute(name): value for name, value in element.items()}
        return root

    def relationships(self, path: str) -> dict[str, Relationship]:
        """What a part refers to, by id. The path "" is the file as a whole."""
        folder, name = posixpath.split(path)
        if (listing := posixpath.join(folder, "_rels", f"{name}.rels")) not in self:
            return {}
        found = {}
        for entry in self.xml(listing):
            target = entry.get("Target", "")
            if entry.get("TargetMode") != "External":
                target = _normal(posixpath.join(folder, target.replace("\\", "/")))
            found[entry.attrib["Id"]] = Relationship(
                posixpath.basename(entry.attrib["Type"]), target
            )
        return found

    def related(self, path: str, kind: str) -> Iterator[str]:
        """The paths of the parts of this kind that a part refers to."""
        links = self.relationships(path).values()
        return (link.target for link in links if link.kind == kind and link.target in self)


def value(element: Element | None, path: str) -> str | None:
    """The `val` of the element at this path, which is how Word stores nearly every property."""
    found = None if element is None else element.find(path)
    return None if found is None else found.get("val", "")


def is_on(setting: str | None) -> bool:
    return setting not in (None, "0", "false", "off")


@cache
def local_name(name: str) -> str:
    return name.rpartition("}")[2]


def _attribute(name: str) -> str:
    """A reference to another part keeps its prefix, since `id` means other things too."""
    return f"r:{local_name(name)}" if "/relationships}" in name else local_name(name)


def _normal(path: str) -> str:
    return posixpath.normpath("/" + unquote(path).replace("\\", "/")).lstrip("/")
