"""`fireside batch`: many prompts through the engine at once, with their results in order."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from msgspec import DecodeError, Struct, ValidationError, convert, json

from fireside.cli import answer, client, inputs
from fireside.cli.asking import INPUT, OUTPUT, Ask, Asking, Extract, Files, Images, Stats
from fireside.cli.models import complete_model, ensure
from fireside.cli.options import grouped, option
from fireside.cli.output import note, status_line, tell, to_json, warn
from fireside.cli.rows import Row, read_rows
from fireside.runtime.errors import Busy, ContextOverflow, FiresideError, InvalidRequest
from fireside.runtime.request import ChatRequest
from fireside.runtime.status import ModelStatus
from fireside.templates.events import Notice, Progress
from fireside.templates.messages import Image, Message
from fireside.templates.reply import Reply, fold

KEYS = ("prompt", "messages")
Result = dict[str, Any]

commands = typer.Typer()


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Turn(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def message(self) -> Message:
        texts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return Message("system" if self.role == "developer" else self.role, [*texts])


class Question(Struct):
    prompt: str | None = None
    messages: list[Turn] | None = None
    system: str | None = None


class Job(Struct):
    """What every row shares."""

    model: str
    asking: Asking
    attached: list[str | Image]
    prompt: str
    extract: bool

    def request(self, question: Question) -> ChatRequest:
        turns = question.messages or [Turn("user", question.prompt or "")]
        if question.system is not None:
            turns = [Turn("system", question.system), *turns]
        messages = [turn.message() for turn in turns]
        if not messages[-1].text.strip():
            raise InvalidRequest("the prompt is empty")
        messages[-1].content = inputs.content(*self.attached, messages[-1].text, self.prompt)
        return self.asking.request(self.model, messages)

    def result(self, row: Row) -> Result:
        """A fault of the row's own goes into its result. Any other ends the run."""
        if row.problem:
            return _heading(row) | {"error": row.problem}
        try:
            request = self.request(convert(row.fields, Question))
            reply = _patiently(request)
        except (ValidationError, InvalidRequest, ContextOverflow) as error:
            return _heading(row) | {"error": str(error)}
        code = answer.first_code_block(reply.message.text) if self.extract else None
        result = _heading(row) | answer.as_json(reply, reply.message.text if code is None else code)
        if request.grammar and (problem := answer.cut_short(reply, request)):
            result["error"] = str(problem)
        return result


class Tally(Struct):
    total: int | None
    started: float
    rows: int = 0
    skipped: int = 0
    failed: int = 0
    cut: int = 0
    tokens: int = 0

    def add(self, result: Result) -> None:
        self.rows += 1
        self.failed += "error" in result
        self.cut += "error" not in result and result.get("finish_reason") == "length"

    def speed(self) -> str:
        seconds = time.monotonic() - self.started
        rows = self.rows - self.skipped
        return f"{rows / seconds:,.1f} rows/s, {self.tokens / seconds:,.0f} tok/s"

    def bar(self) -> str:
        if not self.total:
            return f"{self.rows:,} rows, {self.speed()}"
        filled = 20 * min(self.rows, self.total) // self.total
        each = (time.monotonic() - self.started) / (self.rows - self.skipped)
        minutes, seconds = divmod(round(each * max(0, self.total - self.rows)), 60)
        return (
            f"{'█' * filled:░<20} {self.rows:,}/{self.total:,}, {self.speed()},"
            f" {minutes}:{seconds:02} left"
        )


@commands.command()
@grouped
def batch(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model, a preset or a file.", autocompletion=complete_model
        ),
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The prompts. Left out, stdin.")
    ] = None,
    *,
    prompt: Annotated[
        str | None, option(INPUT, "-p --prompt TEXT", "A question to put after each row.")
    ] = None,
    files: Files = None,
    images: Images = None,
    output: Annotated[
        Path | None, option(OUTPUT, "-o --output FILE", "Write the results here.")
    ] = None,
    skip_done: Annotated[
        bool, option(OUTPUT, "--skip-done", "Go on after the rows that --output holds already.")
    ] = False,
    extract: Extract = False,
    stats: Stats = False,
    no_save: Annotated[
        bool, option(OUTPUT, "--no-save", "Keep the prompts out of the disk cache.")
    ] = False,
    asking: Ask,
) -> None:
    """Run many prompts at once, and print a line of JSON for each, in their order.

    A row is a plain line, or a JSON object with `prompt` or `messages` and perhaps `id`. A bad
    row gives a result with `error`, the rest still run, and the exit status is 1.

    Examples:
      fireside batch smollm2 reviews.txt -p 'Is it good or bad?' --choices good,bad
      fireside batch smollm2 rows.jsonl --schema person.json -o out.jsonl --skip-done
    """
    output = None if output == Path("-") else output
    _check_files(file, output, skip_done)
    if no_save:
        asking.blank.disk_cache = False
    job = Job(ensure(model), asking, inputs.attachments(files, images), prompt or "", extract)
    rows = read_rows(file, KEYS)
    # Input that cannot be read must fail before the model loads and the output is replaced.
    rows = chain([next(rows)], rows)
    parallel = _try_out(job).parallel
    # A pipe can be read only once.
    total = sum(1 for _ in read_rows(file, KEYS)) if file and file.is_file() else None
    tally = Tally(total, time.monotonic())
    if skip_done and output and output.exists():
        _skip_done(rows, output, tally)

    with output.open("ab" if skip_done else "wb") if output else nullcontext() as written:
        out = written or sys.stdout.buffer
        # Twice the slots, so that one that comes free never waits for us.
        for result in _in_order(job.result, rows, 2 * parallel):
            if out.isatty():
                status_line("")
            out.write(to_json(result).encode() + b"\n")
            out.flush()
            tally.add(result)
            tally.tokens += result.get("usage", {}).get("completion_tokens", 0)
            status_line(tally.bar())
    if stats:
        note(f"{tally.rows - tally.skipped:,} rows, {tally.speed()}")
    if tally.cut:
        warn(f'{tally.cut:,} of {tally.rows:,} replies were cut short ("finish_reason":"length")')
    if tally.failed:
        raise FiresideError(f"{tally.failed:,} of {tally.rows:,} rows failed", 'see their "error"')


def _check_files(file: Path | None, output: Path | None, skip_done: bool) -> None:
    if skip_done and not output:
        raise InvalidRequest("--skip-done needs the earlier results", "name their file with -o")
    if file and output and file.exists() and output.exists() and file.samefile(output):
        raise InvalidRequest(f"{output} is the input too", "write the results to another file")


def _try_out(job: Job) -> ModelStatus:
    """Load the model, and let a bad schema or template fail once instead of in every row."""
    with closing(client.chat(job.request(Question("?")))) as events:
        for event in events:
            if isinstance(event, ModelStatus):
                return event
            if isinstance(event, Notice):
                tell(event)
            elif isinstance(event, Progress):
                status_line(f"{answer.STAGES[event.stage]}: {event.fraction:.0%}")
    raise AssertionError("a reply starts with the model's status")


def _patiently(request: ChatRequest) -> Reply:
    while True:
        try:
            return fold(e for e in client.chat(request) if not isinstance(e, ModelStatus))
        except Busy:
            time.sleep(1)


def _heading(row: Row) -> Result:
    """What ties a result to its row."""
    return {"id": row.id} | {key: row.fields[key] for key in KEYS if key in row.fields}


def _skip_done(rows: Iterator[Row], output: Path, tally: Tally) -> None:
    """Take from `rows` those that `output` answers, and drop an unfinished last line."""
    with output.open("r+b") as file:
        kept = 0
        for line in file:
            if not line.endswith(b"\n") and b'{"id":'.startswith(line[:6]):
                break
            try:
                result = json.decode(line, type=Result)
            except (DecodeError, RecursionError):
                result = {}
            row = next(rows, None)
            if row is None or not _heading(row).items() <= result.items():
                raise InvalidRequest(
                    f"line {tally.rows + 1:,} of {output} does not answer that row of the input",
                    "--skip-done needs the same input as before; else write to another file",
                )
            tally.add(result)
            kept += len(line)
        file.truncate(kept)
    tally.skipped = tally.rows
    note(f"{tally.skipped:,} rows are done already")


def _in_order(work: Callable[[Row], Result], rows: Iterable[Row], width: int) -> Iterator[Result]:
    """`map(work, rows)`, `width` rows at a time, reading only a bounded way ahead.

    The threads are daemons, unlike an executor's, so that Ctrl-C need not wait for replies.
    """
    from concurrent.futures import Future
    from queue import Queue
    from threading import Semaphore, Thread

    running = Semaphore(width)
    # Room for many short replies to finish behind a long one.
    pending: Queue[Future[Result] | None] = Queue(32 * width)

    def run(row: Row, future: Future[Result]) -> None:
        try:
            future.set_result(work(row))
        except Exception as error:
            future.set_exception(error)
        running.release()

    def feed() -> None:
        try:
            for row in rows:
                pending.put(future := Future[Result]())
                running.acquire()
                Thread(target=run, args=(row, future), daemon=True).start()
        except Exception as error:
            pending.put(future := Future[Result]())
            future.set_exception(error)
        pending.put(None)

    Thread(target=feed, daemon=True).start()
    while future := pending.get():
        yield future.result()
