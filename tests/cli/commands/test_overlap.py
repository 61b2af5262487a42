"""No output replaces or feeds a file that the same command reads."""

import os
import subprocess
from pathlib import Path

import pytest

from fireside.runtime.core import system
from tests.conftest import FIRESIDE
from tests.support.shell import shared_home

CONTENT = "yes\nno\n"


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory, m={"script": "Hi"}) as folder:
        yield folder


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    for name in "notes/in.txt", "rows.txt":
        Path(name).write_text(CONTENT)
    # Windows lets few users make symbolic links.
    (os.link if system.IS_WINDOWS else os.symlink)("notes/in.txt", "soft")
    Path("hard").hardlink_to("notes/in.txt")


def shell(line):
    if system.IS_WINDOWS and "/dev/" in line:
        pytest.skip("needs /dev")
    command = line.replace("fireside ", f"{FIRESIDE} ").replace(
        "cat ", "type " if system.IS_WINDOWS else "cat "
    )
    return subprocess.run(
        command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "line",
    [
        "fireside batch t/m -o hard --overwrite < soft",
        "fireside batch t/m notes/in.txt -o soft --overwrite",
        "fireside batch t/m /dev/stdin -o hard --overwrite < soft",
        "fireside batch t/m rows.txt -f soft -o hard --overwrite",
        "fireside batch t/m rows.txt -f notes -o hard --overwrite",
        "fireside batch t/m rows.txt --choices soft -o hard --overwrite",
        "fireside batch t/m rows.txt --template soft -o hard --overwrite",
        "cat soft | fireside batch t/m -o hard",
        "fireside batch t/m soft >> hard",
        pytest.param(
            "fireside embed t/m < soft >> hard", marks=pytest.mark.posix("cmd refuses it")
        ),
        "fireside chat t/m -f notes -p Q >> hard",
    ],
)
def test_an_input_is_never_written(line):
    done = shell(line)
    assert done.returncode == 2, done.stderr
    assert Path("hard").read_text() == Path("soft").read_text() == CONTENT


def test_the_model_and_the_config_are_inputs(home):
    for file in home / "config.toml", *home.glob("models/**/*.gguf"):
        done = shell(f"fireside batch t/m rows.txt -o {file} --overwrite")
        assert done.returncode == 2 and "is an input too" in done.stderr


def test_a_file_that_the_shell_has_emptied_is_not_answered():
    done = shell("fireside chat t/m -f rows.txt -p Q > rows.txt")
    assert done.returncode == 2 and "has emptied it" in done.stderr


def test_a_folder_does_not_give_the_output_that_lies_in_it():
    assert "took 1 file" in shell("fireside chat t/m -f notes -p Q > notes/answer.txt").stderr
    line = "fireside batch t/m rows.txt -f notes -o notes/out.jsonl"
    assert shell(line).returncode == 0
    again = shell(line)
    assert again.returncode == 0 and "2 rows are done already" in again.stderr
