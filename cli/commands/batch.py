"""`fireside batch`: many prompts through the engine at once, with their results in order."""

import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from msgspec import DecodeError, json

from fireside.cli.batch.questions import Questions
from fireside.cli.batch.results import (
    JsonResults,
    Outcome,
    ResultFormat,
    TableResults,
    Verdict,
    verdict,
)
from fireside.cli.batch.resume import Asked, claimed, done_rows
from fireside.cli.batch.running import in_order, patiently, try_out
from fireside.cli.inputs.pattern import names_in
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Rows
from fireside.cli.options.asking import INPUT, OUTPUT, Ask, Extract, Files, Images, Stats
from fireside.cli.options.attach import attach
from fireside.cli.options.groups import grouped, option
from fireside.cli.options.names import complete_model, ensure
from fireside.cli.options.rows import RowDialect, RowsFile
from fireside.cli.options.several import SeveralPaths
from fireside.cli.terminal import answer, progress
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core.errors import ContextOverflow, FiresideError, InvalidRequest
from fireside.runtime.core.settings import given, merged
from fireside.templates.prompt import Grammar

commands = typer.Typer()


class BatchCommand(SeveralPaths):
    # The model, and the rows in `-f notes.md rows.txt`.
    needs = 2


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


@commands.command(cls=BatchCommand)
@grouped
def batch(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model, a preset or a file.", autocompletion=complete_model
        ),
    ],
    file: RowsFile = None,
    *,
    prompt: Annotated[
        str | None,
        option(INPUT, "-p --prompt TEXT", "The question. {column} stands for a row's cell."),
    ] = None,
    files: Files = None,
    images: Images = None,
    output: Annotated[
        Path | None,
        option(OUTPUT, "-o --output FILE", "Write the results here: JSON Lines, .csv or .tsv."),
    ] = None,
    skip_done: Annotated[
        bool, option(OUTPUT, "--skip-done", "Go on after the rows that --output holds already.")
    ] = False,
    extract: Extract = False,
    stats: Stats = False,
    no_save: Annotated[
        bool, option(OUTPUT, "--no-save", "Keep the prompts out of the disk cache.")
    ] = False,
    dialect: RowDialect,
    asking: Ask,
) -> None:
    """Run many prompts at once, and give a result for each, in their order.

    A row is a plain line, a JSON object with `prompt` or `messages`, or a record of a table or of
    JSON, whose cells -p picks. A bad row gives a result with `error`, the rest still run, and the
    exit status is 1.

    Examples:
      fireside batch smollm2 reviews.txt -p 'Is it good or bad?' --choices good,bad
      fireside batch smollm2 people.xlsx -p 'Who is this? {bio}' --schema 'job, age int' -o out.csv
      fireside batch smollm2 rows.jsonl --schema person.json -o out.jsonl --skip-done
    """
    output = None if output == Path("-") else output
    _check_files(file, output, skip_done)
    name = ensure(model)
    asking = asking.under(name)
    preset = asking.preset.command
    prompt = (preset.prompt or "") if prompt is None else prompt
    extract, stats = extract or preset.extract, stats or preset.stats
    if no_save or preset.save is False:
        asking.settings.disk_cache = False
    if asking.preset.tools.offered:
        warn("batch runs no tools, so those in config.toml are not offered")

    # Input that cannot be read must fail before the model loads and the output is replaced.
    rows = Rows(file, dialect, "prompt", names_in(prompt))
    questions = Questions(name, asking, prompt, rows)
    questions.attached = attach(
        [*preset.file, *(files or [])], [*preset.image, *(images or [])], asking.request(name, [])
    )
    results = _format(output, rows, asking.settings.grammar, skip_done)
    asked = _asked(questions, prompt, extract)
    waiting, tally = iter(rows), Tally(rows.total)
    with claimed(output) if output else nullcontext(sys.stdout.buffer) as out:
        stored = output if output and output.is_file() else None
        if stored and skip_done and out.tell():
            tally.verdicts.update(done_rows(stored, results, waiting, asked))
            tally.skipped = tally.rows
            note(f"{tally.skipped:,} rows are done already")
        parallel = try_out(questions.trial()).parallel
        tally.started = time.monotonic()
        if not tally.skipped:
            if stored:
                out.truncate(0)
            out.write(results.header)
        if stored:
            asked.save(stored)
        # Send twice what the engine runs at once, so that it always has the next row queued.
        for row, outcome in in_order(partial(_ask, questions, extract), waiting, 2 * parallel):
            with progress.aside() if out.isatty() else nullcontext():
                out.write(results.encode(row, outcome))
                out.flush()
            tally.add(outcome)
    if stats:
        note(f"{tally.rows - tally.skipped:,} rows, {tally.speed()}")
    if cut := tally.verdicts["cut"]:
        warn(f"{cut:,} of {tally.rows:,} replies were cut short ({results.where_cut})")
    if failed := tally.verdicts["failed"]:
        raise FiresideError(f"{failed:,} of {tally.rows:,} rows failed", 'see their "error"')


def _check_files(file: Path | None, output: Path | None, skip_done: bool) -> None:
    if skip_done and not output:
        raise InvalidRequest("--skip-done needs the earlier results", "name their file with -o")
    if file and output and file.exists() and output.exists() and file.samefile(output):
        raise InvalidRequest(f"{output} is the input too", "write the results to another file")
    if output and output.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InvalidRequest(
            "batch does not write workbooks",
            f"write -o {output.with_suffix('.csv')}, which any spreadsheet opens",
        )


def _format(
    output: Path | None, rows: Rows, grammar: Grammar | None, skip_done: bool
) -> ResultFormat:
    if not output or (suffix := output.suffix.lower()) not in (".csv", ".tsv"):
        return JsonResults(grammar)
    if skip_done and output.is_file():
        # Version 0.1 wrote JSON under any name, and 0.2 no column of probabilities.
        without_probability = TableResults(rows, None, tabs=suffix == ".tsv")
        with output.open("rb") as file:
            start = file.read(max(len(JsonResults.START), len(without_probability.header)))
        if start.startswith(JsonResults.START):
            return JsonResults(grammar)
        if grammar and grammar.kind == "choices" and start.startswith(without_probability.header):
            return without_probability
    return TableResults(rows, grammar, tabs=suffix == ".tsv")


def _asked(questions: Questions, prompt: str, extract: bool) -> Asked:
    """All that shapes an answer. How the model is loaded does not, and may change on the way."""
    asking = questions.asking
    preset, settings, grammar = asking.preset, asking.settings, asking.settings.grammar
    sampling = given(merged(settings.sampling, preset.sampling))
    return Asked.of(
        {
            "the model": preset.model,
            "the prompt (-p)": prompt,
            "the system prompt": preset.system if asking.system is None else asking.system,
            "what is attached": questions.attached,
            "--schema": grammar.source if grammar and grammar.kind == "schema" else None,
            "--choices": _choices_text(grammar) if grammar and grammar.kind == "choices" else None,
            "--stop": settings.stop,
            "--max-tokens": settings.max_tokens,
            "--think": preset.think if asking.think is None else asking.think,
            "--effort": asking.effort or preset.effort,
            "--think-budget": settings.think_budget,
            "--think-for": settings.think_seconds,
            "--template": settings.template or preset.template,
            "--extract": extract or None,
        }
        | {f"--{name.replace('_', '-')}": value for name, value in sampling.items()}
    )


def _choices_text(grammar: Grammar) -> str:
    """The choices as version 1 of a settings file spells them for its digest."""
    quoted = (dumps(choice, ensure_ascii=False) for choice in json.decode(grammar.source))
    return f"start: CHOICE\nCHOICE: {'|'.join(quoted)}"


def _ask(questions: Questions, extract: bool, row: Row) -> tuple[Row, Outcome]:
    """A fault of the row's own goes into its outcome. Any other ends the run."""
    if row.problem:
        return row, {"error": row.problem}
    try:
        request = questions.request(row)
        reply = patiently(request)
    except (InvalidRequest, ContextOverflow) as error:
        return row, {"error": str(error)}
    text = reply.message.text
    code = answer.first_code_block(text) if extract else None
    outcome: Outcome = answer.as_json(reply, text if code is None else code)
    problem = answer.cut_short(reply, request)
    if problem and answer.is_useless_if_cut(reply, request):
        outcome["error"] = str(problem)
    elif request.grammar and request.grammar.kind == "schema":
        try:
            outcome = {"answer": outcome["answer"], "parsed": json.decode(text)} | outcome
        except (DecodeError, RecursionError) as error:
            outcome["error"] = f"the answer cannot be read as JSON: {error}"
    return row, outcome
