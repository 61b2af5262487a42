"""Every recipe in docs/scripts.md runs as it is written."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import FIRESIDE
from tests.support.models import install, real_model
from tests.support.scripted import scripted_model
from tests.support.shell import shared_home

pytestmark = pytest.mark.posix("the recipes are for bash")

PAGE = (Path(__file__).parents[2] / "docs/scripts.md").read_text()
RECIPES = re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory) as folder:
        install(scripted_model(folder.parent / "m.gguf", ["```\nx = 1\n```"]), "smollm2")
        install(real_model("minilm"), "minilm")
        install(real_model("minilm-reranker"), "minilm-reranker")
        yield folder


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe[:40])
def test_recipe(recipe, tmp_path):
    if "jq " in recipe and not shutil.which("jq"):
        pytest.skip("needs jq")
    (tmp_path / "notes.md").write_text("The program prints a number.\n")
    (tmp_path / "main.py").write_text("print(1)\n")
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", recipe],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(FIRESIDE).parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
