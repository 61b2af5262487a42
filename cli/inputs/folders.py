"""The files that a folder or a glob stands for."""

import glob
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from fireside.cli.inputs.files import reading
from fireside.runtime.core.errors import InvalidRequest

MAX_FILES = 20_000
# A glob, split at its slashes. An empty one matches all that a folder holds.
Segments = tuple[str, ...]


def is_glob(path: Path | str) -> bool:
    """A name with brackets or a star is a plain name if there is such a file."""
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def files_of(given: Path) -> list[Path]:
    """The files of a folder or a glob, in order of their names.

    The path up to the first wildcard is taken as it is named. Below it, what git ignores stays
    out, and so do links, which could lead to what nobody meant to send.
    """
    top = next(path for path in [given, *given.parents] if not is_glob(path))
    if not os.path.isdir(top):  # noqa: PTH112 (Path's raises where it may not look)
        return []
    files = sorted(islice(_walk(top, given.relative_to(top).parts), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InvalidRequest(
            f"{given} holds more than {MAX_FILES:,} files", "name the folders that matter"
        )
    return files


def _walk(top: Path, pattern: Segments) -> Iterator[Path]:
    from fireside.cli.inputs.gitignore import IgnoreRules, tracked_though_matched

    tracked = {top / path for file in tracked_though_matched(top) for path in (file, *file.parents)}
    # An ignored folder is entered only for the files that git tracks in it.
    waiting = [(top, IgnoreRules.of(top.resolve()), {pattern}, False)]
    while waiting:
        folder, rules, patterns, in_ignored = waiting.pop()
        absolute = folder.resolve()
        with reading(folder), os.scandir(folder) as entries:
            for entry in entries:
                rests = {rest for each in patterns for rest in _after(each, entry.name)}
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder and "**" in pattern:
                    # `**/test*` means files of that name, where `test*` takes whole folders too.
                    rests.discard(())
                if not rests:
                    continue
                is_ignored = in_ignored or rules.ignores(absolute / entry.name, is_folder)
                if is_ignored and folder / entry.name not in tracked:
                    continue
                if is_folder and entry.name != ".git":
                    inside = rules.inside(absolute / entry.name)
                    waiting.append((folder / entry.name, inside, rests, is_ignored))
                elif entry.is_file(follow_symlinks=False) and () in rests:
                    yield folder / entry.name


def _after(pattern: Segments, name: str) -> Iterator[Segments]:
    """Each rest of the pattern that can follow `name`. Only a leading dot matches a hidden name."""
    is_hidden = name.startswith(".")
    first = pattern[0] if pattern else "*"
    if first == "**":
        if not is_hidden:
            yield pattern
        yield from _after(pattern[1:], name)
    elif fnmatch(name, first) and (first.startswith(".") or not is_hidden):
        yield pattern[1:]
