"""Which files git ignores."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from pathspec import GitIgnoreSpec

from fireside.cli.inputs.files import reading


class IgnoreRules(Struct, frozen=True):
    """The rules that hold in one folder. All paths are absolute."""

    # Each ignore file's patterns with the folder that they start from, the weakest file first.
    files: tuple[tuple[Path, GitIgnoreSpec], ...] = ()
    ignore_case: bool = False

    @classmethod
    def of(cls, folder: Path) -> "IgnoreRules":
        """Those of the repository round `folder`, or with none, from the working folder down."""
        upwards = [folder, *folder.parents]
        top = next(filter(_is_repository, upwards), Path.cwd() if Path.cwd() in upwards else folder)
        rules = cls()._with_excludes(top)._with(top, top / ".gitignore")
        for below in reversed(upwards[: upwards.index(top)]):
            rules = rules.inside(below)
        return rules

    def inside(self, subfolder: Path) -> "IgnoreRules":
        rules = self._with_excludes(subfolder) if _is_repository(subfolder) else self
        return rules._with(subfolder, subfolder / ".gitignore")

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """The last pattern that matches decides. Whether a parent is ignored plays no part."""
        for folder, spec in reversed(self.files):
            name = path.relative_to(folder).as_posix()
            for pattern in reversed(spec.patterns):
                if _matches(pattern, name.lower() if self.ignore_case else name, is_folder):
                    return bool(pattern.include)
        return False

    def _with_excludes(self, top: Path) -> "IgnoreRules":
        """With the user's global ignore file, and the repository's `info/exclude`."""
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        user = _git_config(top, "path", "core.excludesFile") or config / "git/ignore"
        ignore_case = self.ignore_case or _git_config(top, "bool", "core.ignoreCase") == "true"
        rules = IgnoreRules(self.files, ignore_case)._with(top, top / user)
        return rules._with(top, _common_git_folder(top) / "info/exclude")

    def _with(self, folder: Path, file: Path) -> "IgnoreRules":
        if not (text := _text(file)):
            return self
        lines = (text.lower() if self.ignore_case else text).splitlines()
        spec = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
        return IgnoreRules((*self.files, (folder, spec)), self.ignore_case)


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def tracked_though_matched(folder: Path) -> list[Path]:
    """The files below `folder` that a pattern matches, but that git tracks and so never ignores."""
    listing = _git(folder, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
    return [Path(name) for name in listing.split("\0") if name]


def _git_config(folder: Path, kind: str, key: str) -> str:
    return _git(folder, "config", f"--type={kind}", "--get", key).rstrip("\n")


def _git(folder: Path, *arguments: str) -> str:
    """git's output, which is empty if it fails or is not installed."""
    # A repository's own config could name a program as its file system monitor.
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=", *arguments]
    with suppress(FileNotFoundError):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        return os.fsdecode(done.stdout)
    return ""


def _common_git_folder(top: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that points elsewhere."""
    own = top / (_text(top / ".git").removeprefix("gitdir:").strip() or ".git")
    return own / _text(own / "commondir").strip()


def _text(file: Path) -> str:
    if not os.path.isfile(file):  # noqa: PTH113 (Path's raises where it may not look)
        return ""
    with reading(file):
        return file.read_text("utf-8-sig", "surrogateescape")


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _matches(pattern: Any, name: str, is_folder: bool) -> bool:
    """Whether a pattern matches this very path.

    pathspec's expressions also match all that is below a folder, and mark its slash with a group.
    Git judges each folder alone, so `!*/` lets it into folders, and brings back no file.
    """
    if is_folder and pattern.pattern.rstrip().endswith("/"):
        name += "/"
    found = pattern.regex.finditer(name) if pattern.regex else ()
    return any(not match.lastgroup or match.end() == len(name) for match in found)
