"""The files that a folder or a glob stands for."""

import random
import subprocess
from pathlib import Path

import pytest

from fireside.cli.inputs import folders
from fireside.runtime.core.errors import InvalidRequest
from tests.support.processes import needs_git

FILES = ["a.md", "b.log", "src/a.md", "src/keep.log", "src/out/c.py", "out/d.py", "src/x y.py"]
PATTERNS = ["*.log", "!keep.log", "out/", "/out", "/a.md", "**/*.py", "!c.py", "# a.md", "x y.py"]
PATTERNS += ["*", "!*/", "!*.py", "src/**", "!src", "/*"]


@pytest.fixture(autouse=True)
def tree(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    for file in map(Path, FILES):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")


def expand(folder_or_glob):
    return sorted(path.as_posix() for path in folders.list_files(Path(folder_or_glob)))


def git(*args):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run(["git", *identity, *args], check=True, capture_output=True)


@needs_git
def test_a_folder_lists_the_files_that_git_would_add():
    git("init")
    listing = ["git", "ls-files", "-oz", "--exclude-standard"]
    (user := Path.home() / ".config/git/ignore").parent.mkdir(parents=True)
    rng = random.Random(5)
    for _ in range(120):
        for file in ".gitignore", "src/.gitignore", ".git/info/exclude", user:
            end = rng.choice(["\n", "\r\n"])
            Path(file).write_text(end.join(rng.sample(PATTERNS, 2)) + end)
        # An ignored folder is taken when it is named, which git would refuse.
        is_ignored = not subprocess.run(["git", "check-ignore", "-q", "src"]).returncode
        for folder in ["."] if is_ignored else [".", "src"]:
            listed = subprocess.check_output([*listing, folder], text=True).split("\0")
            assert expand(folder) == expand(f"{folder}/**/*") == sorted(set(listed) & set(FILES))


def test_hidden_files_and_links_are_left_out():
    Path("out/.env").write_text("secret")
    Path("out/link.md").symlink_to("../a.md")
    Path("out/loop").symlink_to("..")
    assert expand("out") == ["out/d.py"]


@pytest.mark.parametrize("in_repository", [True, False])
@needs_git
def test_an_ignored_folder_that_is_named_still_keeps_its_ignored_files_out(in_repository):
    if in_repository:
        git("init")
    Path(".gitignore").write_text("out/\n*.pem\n")
    Path("out/key.pem").write_text("secret")
    assert expand("out") == expand("out/*") == ["out/d.py"]
    assert expand("**/*.py") == ["src/x y.py"]
    assert expand("*/key.pem") == []


@needs_git
def test_the_ignore_file_that_git_s_config_names_is_obeyed():
    git("init")
    (Path.home() / "mine").write_text("*.LOG\n")
    (Path.home() / "more").write_text("[core]\nexcludesFile = ~/mine\nignoreCase = true\n")
    git("config", "--global", "include.path", "more")
    assert expand("src") == ["src/a.md", "src/out/c.py", "src/x y.py"]


@needs_git
def test_a_worktree_and_a_nested_repository_obey_their_excludes():
    git("init", "src")
    git("-C", "src", "commit", "--allow-empty", "-m", "first")
    git("-C", "src", "worktree", "add", "../tree")
    Path("src/.git/info/exclude").write_text("*.log\n")
    for name in "tree/a.md", "tree/b.log":
        Path(name).write_text("x")
    assert expand("tree") == ["tree/a.md"]
    assert expand("**/*.log") == ["b.log"]


@pytest.mark.posix("needs symbolic links")
def test_a_glob_follows_only_the_symlinks_that_it_names(tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside")).joinpath("key.py").write_text("secret")
    for name, target in ("away", outside), ("key.py", outside / "key.py"), ("a", "."), ("b", ".."):
        Path("out", name).symlink_to(target)
    assert expand("out/**/*.py") == ["out/d.py"]
    assert expand("out/*/*.py") == []
    assert expand("out/away/*.py") == ["out/away/key.py"]


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        ("*.md", ["a.md"]),
        ("*/*.md", ["src/a.md"]),
        ("**/a.md", ["a.md", "src/a.md"]),
        ("**/o*", []),
        ("o*", ["out/d.py"]),
        ("src/**/out/*", ["src/out/c.py"]),
        (".*.md", [".hidden.md"]),
        ("absent/*", []),
    ],
)
def test_a_glob_matches_as_in_a_shell(pattern, files):
    Path(".hidden.md").write_text("x")
    assert expand(pattern) == files


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", len(FILES) - 1)
    with pytest.raises(InvalidRequest, match="more than 6 files"):
        expand(".")


@needs_git
def test_a_tracked_file_is_listed_though_an_ignore_pattern_matches_it():
    git("init")
    git("add", "src/out/c.py", "b.log")
    Path(".gitignore").write_text("out/\n*.log\n")
    Path("src/out/secret.py").write_text("x")
    assert expand(".") == ["a.md", "b.log", "src/a.md", "src/out/c.py", "src/x y.py"]
    assert expand("src/**/*.py") == ["src/out/c.py", "src/x y.py"]


@pytest.mark.parametrize("name", ["out", "a [b]*", "!x "])
@needs_git
def test_anchored_rules_apply_inside_an_ignored_folder_that_is_named(name):
    git("init")
    (folder := Path(name, "deep")).mkdir(parents=True)
    for file in "key", "a.md":
        (folder / file).write_text("x")
    Path(".gitignore").write_text("/*/\n/*/deep/key\n")
    assert expand(folder) == expand(folder / "*") == [f"{name}/deep/a.md"]


@needs_git
def test_outside_a_repository_a_subfolder_obeys_its_own_ignore_file():
    Path("src/.gitignore").write_text("*.log\nout/\n")
    assert expand(".") == ["a.md", "b.log", "out/d.py", "src/a.md", "src/x y.py"]


@needs_git
def test_a_submodule_obeys_its_own_rules():
    git("init", "src")
    git("-C", "src", "commit", "--allow-empty", "-m", "first")
    git("init")
    git("add", "src")
    Path("src/.gitignore").write_text("*.py\n*.log\n")
    assert expand(".") == ["a.md", "b.log", "out/d.py", "src/a.md"]


@needs_git
def test_the_variables_of_a_git_hook_do_not_hide_the_rules(monkeypatch):
    git("init")
    Path(".gitignore").write_text("*.log\n*.py\n")
    monkeypatch.setenv("GIT_DIR", str(Path(".git").resolve()))
    assert expand("src") == ["src/a.md"]


def test_without_git_only_a_folder_with_ignore_rules_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert expand(".") == sorted(FILES)
    Path("src/.gitignore").write_text("*.log\n")
    with pytest.raises(InvalidRequest, match="what git ignores in src: git is not installed"):
        expand(".")


@needs_git
def test_a_repository_that_git_cannot_read_is_refused():
    Path(".git").write_text("gitdir: absent")
    with pytest.raises(InvalidRequest, match=r"what git ignores in \.: fatal"):
        expand(".")
