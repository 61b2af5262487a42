"""Shows how a pull is going on stderr: a bar on a terminal, and a line a step elsewhere."""

from types import TracebackType

from rich import progress
from rich.console import Console

from fireside.cli.output import note, printable
from fireside.runtime.units import size


class Bar:
    def __init__(self) -> None:
        self.console = Console(stderr=True)
        self.live: progress.Progress | None = None

    def __enter__(self) -> "Bar":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stop()

    def say(self, text: str) -> None:
        self._stop()
        note(text)

    def start(self, label: str, total: int, done: int = 0) -> None:
        self.say(f"{label} ({size(total)}{f', resuming at {size(done)}' if done else ''})")
        if self.console.file.isatty():
            self.live = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TaskProgressColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=self.console,
                transient=True,
            )
            self.live.add_task(printable(label), total=total, completed=done)
            self.live.start()

    def advance(self, count: int) -> None:
        if self.live:
            self.live.advance(self.live.task_ids[0], count)

    def _stop(self) -> None:
        if self.live:
            self.live.stop()
        self.live = None
