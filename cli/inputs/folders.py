"""The files that a folder or a glob stands for."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fireside.cli.inputs.files import reading
from fireside.runtime.core.errors import InvalidRequest

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 20_000
# Each ignore file's patterns, with the absolute path of the folder that they start from.
Rules = list[tuple[Path, "GitIgnoreSpec"]]


def is_glob(path: Path | str) -> bool:
    """A name with brackets or a star is a plain name if there is such a file."""
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matching(pattern: Path | str) -> Iterator[Path]:
    return map(Path, glob.iglob(str(pattern), recursive=True))  # noqa: PTH207 (may be absolute)


def files_of(given: Path) -> list[Path]:
    """The files of a folder or a glob, in order of their names."""
    files: dict[Path, None] = {}
    for file in _matches(given) if is_glob(given) else _walk(given, _rules_above(given)):
        files[file] = None
        if len(files) > MAX_FILES:
            raise InvalidRequest(
                f"{given} holds more than {MAX_FILES:,} files", "name the folders that matter"
            )
    return sorted(files)


def _matches(pattern: Path) -> Iterator[Path]:
    """As in a shell, a glob takes what it matches, whether or not git ignores it."""
    for match in matching(pattern):
        if os.path.isfile(match):  # noqa: PTH113 (Path's raises where it may not look)
            yield match
        # `**` goes into folders by itself.
        elif "**" not in pattern.parts and os.path.isdir(match):  # noqa: PTH112
            yield from _walk(match, _rules_above(match))


def _walk(top: Path, above: Rules) -> Iterator[Path]:
    """Links are left alone: one could lead out of the folder, to what nobody meant to send."""
    waiting = [(top, above)]
    while waiting:
        folder, rules = waiting.pop()
        place = folder.resolve()
        rules = rules + _rules(place, ".gitignore")
        with reading(folder), os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name.startswith(".") or _is_ignored(place / entry.name, is_folder, rules):
                    continue
                if is_folder:
                    waiting.append((folder / entry.name, rules))
                elif entry.is_file(follow_symlinks=False):
                    yield folder / entry.name


def _rules_above(folder: Path) -> Rules:
    """What the repository round `folder` ignores, unless that is `folder`, which was asked for."""
    place = folder.resolve()
    rules: Rules = []
    for parent in [place, *place.parents]:
        if parent != place:
            rules = _rules(parent, ".gitignore") + rules
        if os.path.lexists(parent / ".git"):
            rules = _rules(parent, ".git/info/exclude") + rules
            return [] if _is_ignored(place, True, rules) else rules
    return []


def _rules(folder: Path, name: str) -> Rules:
    from pathspec import GitIgnoreSpec

    if not os.path.isfile(file := folder / name):  # noqa: PTH113
        return []
    with reading(file):
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    """The nearest ignore file that speaks of the path decides."""
    for folder, patterns in reversed(rules):
        name = path.relative_to(folder).as_posix()
        for rule in reversed(patterns.patterns if folder != path else []):
            if _names(rule, name, is_folder):
                return bool(rule.include)
    return False


def _names(rule: Any, name: str, is_folder: bool) -> bool:
    """Whether a pattern matches this very path.

    pathspec's expressions also match all that is below a folder, and mark its slash with a group.
    Git judges each folder alone, so `!*/` lets it into folders, and brings back no file.
    """
    name += "/" * (is_folder and rule.pattern.rstrip().endswith("/"))
    found = rule.regex.finditer(name) if rule.regex else ()
    return any(not match.lastgroup or match.end() == len(name) for match in found)
