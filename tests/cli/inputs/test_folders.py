"""The files that a folder or a glob stands for."""

import random
import subprocess
from pathlib import Path

import pytest

from fireside.cli.inputs import folders
from fireside.runtime.core.errors import InvalidRequest

FILES = ["a.md", "b.log", "src/a.md", "src/keep.log", "src/out/c.py", "out/d.py", "src/x y.py"]
PATTERNS = ["*.log", "!keep.log", "out/", "/out", "/a.md", "**/*.py", "!c.py", "# a.md", "x y.py"]
PATTERNS += ["*", "!*/", "!*.py", "src/**", "!src", "/*"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, FILES):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")


def taken(given):
    return sorted(map(str, folders.files_of(Path(given))))


def test_a_folder_holds_what_git_would_add():
    subprocess.run(["git", "init", "-q"], check=True)
    listing = ["git", "ls-files", "-oz", "--exclude-per-directory=.gitignore"]
    chance = random.Random(5)
    for _ in range(120):
        for folder in ".", "src":
            end = chance.choice(["\n", "\r\n"])
            Path(folder, ".gitignore").write_text(end.join(chance.sample(PATTERNS, 3)) + end)
        # An ignored folder is taken when it is named, which git would refuse.
        is_ignored = not subprocess.run(["git", "check-ignore", "-q", "src"]).returncode
        for folder in ["."] if is_ignored else [".", "src"]:
            listed = subprocess.check_output([*listing, folder], text=True).split("\0")
            assert taken(folder) == sorted(set(listed) & set(FILES))


def test_hidden_files_and_links_are_left_out():
    Path("out/.env").write_text("secret")
    Path("out/link.md").symlink_to("../a.md")
    Path("out/loop").symlink_to("..")
    assert taken("out") == ["out/d.py"]


def test_what_is_named_is_taken_though_git_ignores_it():
    Path(".git").mkdir()
    Path(".gitignore").write_text("out/\n*.log\n")
    assert taken("out") == ["out/d.py"]
    assert taken("**/*.log") == ["b.log", "src/keep.log"]


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", len(FILES) - 1)
    with pytest.raises(InvalidRequest, match="more than 6 files"):
        taken(".")
