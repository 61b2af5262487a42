"""One home and one server for the tests of a module that drives the command."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.conftest import FIRESIDE, fireside, isolate
from tests.support.models import install
from tests.support.processes import SIGNALLABLE
from tests.support.scripted import scripted_model


@contextmanager
def shared_home(tmp_path_factory, **models):
    """A home that stores each of `models`, given as arguments of `scripted_model`, as `t/NAME`."""
    folder = tmp_path_factory.mktemp("shell")
    with pytest.MonkeyPatch.context() as patch:
        home = isolate(folder, patch)
        patch.setenv("HF_HUB_OFFLINE", "1")
        # It would hide a missing flush.
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        for name, arguments in models.items():
            install(scripted_model(folder / f"{name}.gguf", **arguments), f"t/{name}")
        yield home
        fireside("stop")


def start(*args, **options):
    """The real command, still running, with pipes of text."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([FIRESIDE, *map(str, args)], text=True, **SIGNALLABLE | pipes | options)
