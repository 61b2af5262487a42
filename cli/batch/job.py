"""One batch: asking each row, and writing the results to a stream or to a file that resumes."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, json

from fireside.cli.batch import outfile
from fireside.cli.batch.questions import Questions
from fireside.cli.batch.results import (
    JsonResults,
    Outcome,
    ResultFormat,
    Verdict,
    format_for,
    verdict,
)
from fireside.cli.batch.resume import Asked, EarlierRun, earlier_run
from fireside.cli.batch.running import ask, in_order, preflight
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Rows
from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest


class Tally:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self.verdicts: Counter[Verdict] = Counter()
        self.skipped = self.tokens = 0
        self.started = time.monotonic()

    @property
    def rows(self) -> int:
        return self.verdicts.total()

    def speed(self) -> str:
        seconds = time.monotonic() - self.started
        rows = self.rows - self.skipped
        return f"{rows / seconds:,.1f} rows/s, {self.tokens / seconds:,.0f} tok/s"

    def add(self, outcome: Outcome) -> None:
        self.verdicts[verdict(outcome)] += 1
        self.tokens += outcome.get("usage", {}).get("completion_tokens", 0)
        rows = f"{self.rows:,}/{self.total:,}" if self.total else f"{self.rows:,} rows"
        progress.show(f"{rows}, {self.speed()}", self.rows, self.total, "rows")


class BatchJob:
    def __init__(self, questions: Questions, rows: Rows, extract: bool) -> None:
        self._questions, self._rows, self._extract = questions, rows, extract
        self._grammar = questions.settings.grammar
        self._waiting = iter(rows)
        self._parallel = 1
        self.results: ResultFormat = JsonResults(self._grammar)
        self.tally = Tally(rows.total)

    def to_stream(self, out: BinaryIO, name: Path | None = None) -> None:
        self.results = format_for(name, self._rows, self._grammar, resumes=False)
        self._load_model()
        out.write(self.results.header)
        self._write_rest(out)

    def to_file(self, output: Path, overwrite: bool, unrecorded_ok: bool) -> None:
        """Go on after the results that `output` holds, and first retry those that failed."""
        asked = Asked.of(self._questions, self._extract)
        with outfile.locked(output):
            size = output.stat().st_size
            resumes = size > 0 and not overwrite
            self.results = format_for(output, self._rows, self._grammar, resumes)
            earlier = EarlierRun()
            if resumes:
                asked.check(output, unrecorded_ok)
                earlier = earlier_run(output, self.results, self._waiting, unrecorded_ok)
                self._count(earlier)
            self._load_model()
            if size > earlier.end:
                outfile.splice(output, [(range(earlier.end, size), b"")])
            asked.save(output)
            if earlier.failed:
                again = self._answered(failed.row for failed in earlier.failed)
                outfile.splice(
                    output, zip((failed.span for failed in earlier.failed), again, strict=True)
                )
            with output.open("ab") as file:
                if not earlier.end:
                    file.write(self.results.header)
                self._write_rest(file)

    def _count(self, earlier: EarlierRun) -> None:
        self.tally.verdicts.update(earlier.done)
        self.tally.skipped = self.tally.rows
        retried = f", and {len(earlier.failed):,} that failed are tried again"
        done = "1 row is" if self.tally.skipped == 1 else f"{self.tally.skipped:,} rows are"
        note(f"{done} done already{retried if earlier.failed else ''}")

    def _load_model(self) -> None:
        questions = self._questions
        self._parallel = preflight(questions.settings, questions.sample_messages()).parallel
        self.tally.started = time.monotonic()

    def _write_rest(self, out: BinaryIO) -> None:
        for result in self._answered(self._waiting):
            with progress.aside() if out.isatty() else nullcontext():
                out.write(result)
                out.flush()

    def _answered(self, rows: Iterable[Row]) -> Iterator[bytes]:
        # Send twice what the engine runs at once, so that it always has the next row queued.
        for row, outcome in in_order(self._ask, rows, 2 * self._parallel):
            yield self.results.encode(row, outcome)
            self.tally.add(outcome)

    def _ask(self, row: Row) -> tuple[Row, Outcome]:
        """A fault of the row's own goes into its outcome. Any other ends the run."""
        if row.problem:
            return row, {"error": row.problem}
        try:
            result = ask(self._questions.settings, self._questions.messages(row))
        except (InvalidRequest, ContextOverflow) as error:
            return row, {"error": str(error)}
        outcome = result.as_json(self._extract)
        if failure := result.failure(self._extract):
            outcome["error"] = str(failure)
        elif self._grammar and self._grammar.kind == "schema":
            try:
                parsed = json.decode(result.text)
                outcome = {"answer": outcome["answer"], "parsed": parsed} | outcome
            except (DecodeError, RecursionError) as error:
                outcome["error"] = f"the answer cannot be read as JSON: {error}"
        return row, outcome
