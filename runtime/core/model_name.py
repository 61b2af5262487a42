"""A model's name, split from its adapter, and the one rule for whether it is a path."""

import os
import re
from pathlib import Path, PurePath
from typing import NamedTuple

RELATIVE_PREFIXES = ("./", "../", f".{os.sep}", f"..{os.sep}")


class ModelName(NamedTuple):
    """`MODEL` or `MODEL+ADAPTER`.

    A path is made absolute where the user wrote it: on the command line or in config.toml. From
    then on, and in any name from the network, only an absolute path counts as a path.
    """

    model: str
    adapter: str = ""

    @classmethod
    def parse(cls, text: str, folder: Path | None = None) -> "ModelName":
        """Split off the adapter. With `folder`, also resolve a path that was written there."""
        model, _, adapter = text.rpartition("+")
        # A plus may also be a part of a file's or a folder's name.
        if not model or not adapter or PurePath(adapter).name != adapter or _has_gguf_suffix(text):
            model, adapter = text, ""
        if folder is not None and _is_written_as_path(model, folder):
            expanded = os.path.expanduser(model)  # noqa: PTH111 (Path's raises for ~nobody)
            model = str((folder / expanded).absolute())
        return cls(model, adapter)

    @property
    def is_path(self) -> bool:
        return Path(self.model).is_absolute()

    def __str__(self) -> str:
        return f"{self.model}+{self.adapter}" if self.adapter else self.model


def _is_written_as_path(text: str, folder: Path) -> bool:
    if text.startswith(("~", *RELATIVE_PREFIXES)) or PurePath(text).root:
        return True
    if not _has_gguf_suffix(text):
        return False
    # OWNER/REPO/FILE.gguf and OWNER/REPO:FILE.gguf name files on the hub, unless they exist here.
    may_be_on_hub = len(re.split("[/:]", text)) > 2
    return not may_be_on_hub or os.access(folder / text, os.F_OK)


def _has_gguf_suffix(text: str) -> bool:
    return text.lower().endswith(".gguf")
