"""The parts of a Word file, which is a ZIP archive of XML, and how they refer to each other."""

import io
import posixpath
import zipfile
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element


class Relationship(NamedTuple):
    # The last word of its type, such as "footnotes".
    kind: str
    # The path of a part, or an address outside the file.
    target: str


class Package:
    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._members = {n.replace("\\", "/").lower(): n for n in self._archive.namelist()}

    def __contains__(self, path: str) -> bool:
        return path.lower() in self._members

    def read(self, path: str) -> bytes:
        return self._archive.read(self._members[path.lower()])

    def xml(self, path: str) -> Element:
        """A part's tree, without namespaces, which differ between the standard's two forms."""
        root = ElementTree.fromstring(self.read(path))
        for element in root.iter():
            element.tag = _local(element.tag)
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
                target = posixpath.normpath(posixpath.join("/", folder, unquote(target)))[1:]
            found[entry.attrib["Id"]] = Relationship(
                posixpath.basename(entry.attrib["Type"]), target
            )
        return found

    def related(self, path: str, kind: str) -> str | None:
        """The path of the part of this kind that a part refers to."""
        targets = (target for k, target in self.relationships(path).values() if k == kind)
        return next((target for target in targets if target in self), None)


def value(element: Element | None, path: str) -> str | None:
    """The `val` of the element at this path, which is how Word stores nearly every property."""
    found = None if element is None else element.find(path)
    return None if found is None else found.get("val", "")


def is_on(setting: str | None) -> bool:
    return setting not in (None, "0", "false", "off")


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _attribute(name: str) -> str:
    """A reference to another part keeps its prefix, since `id` means other things too."""
    return f"r:{_local(name)}" if "/relationships}" in name else _local(name)
