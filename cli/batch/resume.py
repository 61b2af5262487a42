"""Going on with a batch: a record of what was asked, and the check of the results so far."""

import stat
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from json import dumps
from pathlib import Path

from msgspec import DecodeError, Struct, field, json, structs

from fireside.cli.batch.questions import Questions
from fireside.cli.batch.results import ResultFormat, Verdict
from fireside.cli.inputs.row import Row
from fireside.cli.options.names import find, without_adapter
from fireside.runtime.core.config import Preset
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write
from fireside.runtime.core.settings import merged
from fireside.templates.prompt import Grammar

VERSION = 1
WEIGHTS = "the model's file"
WEIGHT_SAMPLES, WEIGHT_SAMPLE_BYTES = 64, 4096
OTHERWISE = "write to another file, or pass --overwrite to replace it"


class Asked(Struct):
    """What shaped the answers in an output. It lies beside it, and holds no text of the user's."""

    version: int
    # A digest of each setting's value, under the words that a message has for it.
    digests: dict[str, str]

    @classmethod
    def of(cls, questions: Questions, extract: bool) -> "Asked":
        digests = {
            name: sha256(json.encode(value)).hexdigest()[:16]
            for name, value in _settings(questions, extract).items()
            if value not in (None, "", [])
        }
        return cls(VERSION, digests)

    def save(self, output: Path) -> None:
        with atomic_write(record_of(output), stat.S_IMODE(output.stat().st_mode)) as file:
            file.write(json.encode(self))

    def check(self, output: Path, unrecorded_ok: bool) -> None:
        """Refuse to add to answers that were asked otherwise, or to any other file."""
        try:
            earlier = json.decode(record_of(output).read_bytes(), type=Asked)
        except (OSError, DecodeError):
            if unrecorded_ok:
                return
            raise InvalidRequest(
                f"{output} exists, and has no record of being this batch's results",
                f"{OTHERWISE}; if it is, --skip-done goes on with it",
            ) from None
        if earlier.version > VERSION:
            raise InvalidRequest(
                f"{output} was begun by a newer fireside", f"use that; else {OTHERWISE}"
            )
        # Earlier records lack this entry.
        earlier.digests.setdefault(WEIGHTS, self.digests[WEIGHTS])
        changes = [
            f"{name} is {'new' if not was else 'missing' if not now else 'different'}"
            for name in earlier.digests | self.digests
            if (was := earlier.digests.get(name)) != (now := self.digests.get(name))
        ]
        if changes:
            raise InvalidRequest(
                f"the answers in {output} came from other settings: {', '.join(changes)}",
                f"use the same ones; else {OTHERWISE}",
            )


def _settings(questions: Questions, extract: bool) -> dict[str, object]:
    """All that shapes an answer. How the model is loaded does not, and may change on the way."""
    settings = questions.settings
    flags, preset, grammar = settings.flags, settings.preset, settings.grammar
    limits, sampling = settings.limits, structs.asdict(merged(flags.sampling, preset.sampling))
    flag_layer = Preset(
        system=flags.system, think=flags.think, effort=flags.effort, template=flags.template
    )
    layered = merged(flag_layer, preset)
    return {
        "the model": preset.model,
        WEIGHTS: _weight_samples(find(without_adapter(preset.model)).path),
        "the prompt (-p)": questions.prompt,
        "the system prompt": layered.system,
        "what is attached": questions.attached,
        "--schema": grammar.source if grammar and grammar.kind == "schema" else None,
        "--choices": _choices_text(grammar) if grammar and grammar.kind == "choices" else None,
        "--stop": limits.stop,
        "--max-tokens": limits.max_tokens,
        "--think": layered.think,
        "--effort": layered.effort,
        "--think-budget": limits.think_budget,
        "--think-for": limits.think_for,
        "--template": layered.template,
        "--extract": extract or None,
    } | {f"--{name.replace('_', '-')}": value for name, value in sampling.items()}


def _weight_samples(path: Path) -> list[bytes]:
    """Enough of a file to tell it from another quant or fine-tune, even after it was copied."""
    size = path.stat().st_size
    with path.open("rb") as file:
        samples = []
        for number in range(WEIGHT_SAMPLES):
            file.seek(size * number // WEIGHT_SAMPLES)
            samples.append(file.read(WEIGHT_SAMPLE_BYTES))
    return samples


def _choices_text(grammar: Grammar) -> str:
    """The choices as version 1 of a settings file spells them for its digest."""
    quoted = (dumps(choice, ensure_ascii=False) for choice in json.decode(grammar.source))
    return f"start: CHOICE\nCHOICE: {'|'.join(quoted)}"


def record_of(output: Path) -> Path:
    file = output.resolve()
    return file.with_name(f".{file.name}.fireside")


class FailedRow(Struct):
    row: Row
    # The bytes of the output that hold its result.
    span: range


class EarlierRun(Struct):
    """What an output holds already."""

    # Where its last whole result ends.
    end: int = 0
    done: Counter[Verdict] = field(default_factory=Counter)
    failed: list[FailedRow] = []


def earlier_run(
    output: Path, results: ResultFormat, rows: Iterator[Row], lenient: bool
) -> EarlierRun:
    """Take from `rows` those that `output` has a result for."""
    with output.open("rb") as file:
        header = file.read(len(results.header))
        if not results.header.startswith(header):
            raise InvalidRequest(
                f"{output} has other columns than these results",
                f"to go on, give the same input as before; else {OTHERWISE}",
            )
        earlier = EarlierRun(len(header) if header == results.header else 0)
        for number, stored in enumerate(results.stored(file), 1):
            row = next(rows, None)
            verdict = (
                results.judge(stored.content, row, lenient) if row and stored.content else None
            )
            if not (row and verdict):
                raise InvalidRequest(
                    f"result {number:,} in {output} does not answer that row of the input",
                    f"to go on, give the same input as before; else {OTHERWISE}",
                )
            if verdict == "failed":
                earlier.failed.append(FailedRow(row, range(earlier.end, stored.end)))
            else:
                earlier.done[verdict] += 1
            earlier.end = stored.end
    return earlier
