"""One batch: ask each row, and write the results to a stream or to a resumable file."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, json

from fireside.cli.batch.output_file import OutputFile
from fireside.cli.batch.parallel import ask, map_in_order, preflight
from fireside.cli.batch.questions import Questions
from fireside.cli.batch.results import (
    JsonResults,
    Outcome,
    ResultFormat,
    RowStatus,
    format_for,
    row_status,
)
from fireside.cli.batch.resume import EarlierResults, SettingsRecord, read_earlier_results
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Rows
from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.units import plural


class BatchStats:
    def __init__(self, total_rows: int | None) -> None:
        self.total_rows = total_rows
        self.counts: Counter[RowStatus] = Counter()
        # Rows that an earlier run finished.
        self.num_skipped = 0
        self.completion_tokens = 0
        self.started_at = time.perf_counter()

    @property
    def num_rows(self) -> int:
        return self.counts.total()

    def format_speed(self) -> str:
        seconds = time.perf_counter() - self.started_at
        rows = self.num_rows - self.num_skipped
        return f"{rows / seconds:,.1f} rows/s, {self.completion_tokens / seconds:,.0f} tok/s"

    def add(self, outcome: Outcome) -> None:
        self.counts[row_status(outcome)] += 1
        self.completion_tokens += outcome.get("usage", {}).get("completion_tokens", 0)
        done, total = self.num_rows, self.total_rows
        count = f"{done:,}/{total:,}" if total else plural(done, "row")
        progress.show(f"{count}, {self.format_speed()}", done, total, "rows")


class BatchJob:
    def __init__(self, questions: Questions, rows: Rows, extract: bool) -> None:
        self._questions, self._rows, self._extract = questions, rows, extract
        self._grammar = questions.settings.grammar
        self._remaining_rows = iter(rows)
        self._parallel = 1
        self.results: ResultFormat = JsonResults(self._grammar)
        self.stats = BatchStats(rows.total)

    def to_stream(self, out: BinaryIO, name: Path | None = None) -> None:
        self.results = format_for(name, self._rows, self._grammar, resumes=False)
        self._load_model()
        out.write(self.results.header)
        self._write_remaining(out)

    def to_file(self, output: Path, overwrite: bool, skip_done: bool) -> None:
        """Resume after the results that `output` holds, first retrying those that failed."""
        record = SettingsRecord.of(self._questions, self._extract)
        with ExitStack() as locks:
            output_file = OutputFile(output, locks)
            size = output.stat().st_size
            resumes = size > 0 and not overwrite
            self.results = format_for(output, self._rows, self._grammar, resumes)
            earlier = EarlierResults()
            if resumes:
                record.check(output, skip_done)
                earlier = read_earlier_results(
                    output, self.results, self._remaining_rows, skip_done
                )
                self._count_earlier(earlier)
            self._load_model()
            if size > earlier.end:
                output_file.splice([(range(earlier.end, size), b"")])
            record.save(output)
            if earlier.failed:
                retried = self._run_rows(earlier.failed.values())
                output_file.splice(zip(earlier.failed, retried, strict=True))
            with output.open("ab") as file:
                if not earlier.end:
                    file.write(self.results.header)
                self._write_remaining(file)

    def _count_earlier(self, earlier: EarlierResults) -> None:
        self.stats.counts.update(earlier.done)
        self.stats.num_skipped = self.stats.num_rows
        retried = f", and {len(earlier.failed):,} that failed are tried again"
        num_done = self.stats.num_skipped
        done = "1 row is" if num_done == 1 else f"{num_done:,} rows are"
        note(f"{done} done already{retried if earlier.failed else ''}")

    def _load_model(self) -> None:
        questions = self._questions
        self._parallel = preflight(questions.settings, questions.sample_messages()).parallel
        self.stats.started_at = time.perf_counter()

    def _write_remaining(self, out: BinaryIO) -> None:
        for result in self._run_rows(self._remaining_rows):
            with progress.suspend() if out.isatty() else nullcontext():
                out.write(result)
                out.flush()

    def _run_rows(self, rows: Iterable[Row]) -> Iterator[bytes]:
        # Send twice what the engine runs at once, so that it always has the next row queued.
        for row, outcome in map_in_order(self._ask, rows, 2 * self._parallel):
            yield self.results.encode(row, outcome)
            self.stats.add(outcome)

    def _ask(self, row: Row) -> tuple[Row, Outcome]:
        """Ask one row. An error that the row caused goes into its outcome; any other is raised."""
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
