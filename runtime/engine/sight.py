"""A model's projector, which takes no memory until the first image comes."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import EngineError, NoRoom
from fireside.runtime.core.status import Share
from fireside.runtime.core.units import size
from fireside.runtime.ipc.messages import Grew
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import devices
from fireside.runtime.llama.model import Model
from fireside.runtime.store.header import read_header
from fireside.templates.events import Notice

if TYPE_CHECKING:
    from fireside.runtime.llama.vision import Projector


class Sight:
    def __init__(
        self,
        path: str,
        model: Model,
        plan: Plan,
        others: tuple[Share, ...],
        report: Callable[[Grew | Notice], None],
    ) -> None:
        """`plan` has the one GPU that the projector may use, if any. `others` is as in `Load`."""
        self._path, self._model, self._plan, self._others = path, model, plan, others
        self._report = report
        self._projector: Projector | None = None
        self._lock = threading.Lock()
        self._untold: list[Notice] = []

    def check(self) -> None:
        """Raise if the file is no projector for this model. The library must read it to tell."""
        self._open(None).close()

    def projector(self) -> "Projector":
        """The first call loads it, on the caller's thread. After a failure the next tries again."""
        with self._lock:
            self._projector = self._projector or self._load()
            return self._projector

    def untold(self) -> list[Notice]:
        """What the load had to say, for the first request that asks."""
        notices, self._untold = self._untold, []
        return notices

    def _load(self) -> "Projector":
        weights = weights_in(self._path)
        # As much again as its weights, for work space.
        need = 2 * weights
        gpus = devices.gpus(self._others) if self._plan.devices else []
        gpu = next((gpu for gpu in gpus if gpu.name in self._plan.devices), None)
        if gpu and gpu.room >= need:
            # A driver's count of free memory is only a guess.
            with contextlib.suppress(NoRoom):
                projector = self._open(gpu.name)
                self._report(Grew(Share(gpu.name, 0, need)))
                return projector
        # A paged model leaves no memory free, but gives way to whatever asks for some.
        if (free := hardware.free_memory()) < weights and not self._plan.paged:
            raise NoRoom(
                f"the image projector needs {size(weights)} of memory, and {size(free)} is free",
                "close other programs, or pass a smaller --ctx",
            )
        projector = self._open(None)
        self._report(Grew(Share("CPU", 0, need)))
        if gpu:
            text = (
                f"images are read on the CPU, which is slower: that needs {size(need)} on "
                f"{gpu.name}, and there is room for {size(gpu.room)}. A smaller --ctx leaves more"
            )
            self._untold = [notice := Notice(text, warning=True)]
            self._report(notice)
        return projector

    def _open(self, device: str | None) -> "Projector":
        from fireside.runtime.llama.vision import Projector

        return Projector(self._path, self._model, self._plan, device)


def weights_in(path: str) -> int:
    """The bytes of a projector's weights. Raises if its header shows a fault."""
    header = read_header(Path(path))
    if header.architecture != "clip":
        raise EngineError(
            f"{Path(path).name} is no image projector",
            "pass the mmproj file that was published with this model",
        )
    return sum(header.tensors.values())
