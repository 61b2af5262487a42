"""A draft head: a layer or a few that predict from the model's own hidden state.

For each token the head takes the model's hidden row of the token before. To draft further, it takes
its own token and its own row. Three kinds differ from there:

| Kind | Rows | Cache |
|---|---|---|
| mtp (Qwen) | The last layer's | Its own |
| assistant (Gemma 4) | The last layer's, of the newest token only | None: it reads the model's |
| eagle3 | Three layers', which its encoder fuses | Its own, one position behind |

The rows wait in a backlog until a draft is wanted, so that an unused head costs next to nothing.
"""

import ctypes
import functools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import llama_cpp
import msgspec
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama.backend import BEST_TWO, Feed, Rows
from fireside.runtime.llama.library import view
from fireside.runtime.llama.model import Model, vocabulary_size
from fireside.runtime.llama.native import (
    load_state,
    open_context,
    save_state,
    state_size,
    succeeded,
)
from fireside.runtime.llama.shortlist import Outputs
from fireside.runtime.store.header import HeadKind

Row = NDArray[np.float32]

# A backlog this long is fed to the head, since a batch of this size is efficient.
FLUSH = 128
# A head that is not in use keeps only this many rows, for its next trial.
IDLE_BACKLOG = 8


@dataclass
class _Backlog:
    """A slot's tokens from `start` on, which the head's cache lacks."""

    start: int
    tokens: list[int]
    # One more than the tokens: the row before each, and then the last one's own.
    rows: list[Row]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def skip(self, count: int) -> None:
        self.start += count
        del self.tokens[:count], self.rows[:count]


class _Saved(msgspec.Struct, array_like=True):
    start: int
    tokens: list[int]
    rows: bytes
    cache: bytes


class _Input(NamedTuple):
    slot: int
    position: int
    token: int
    row: Row
    output: bool


class Head:
    """A `Predictor`. Its slots mirror the model's, whose `Context` tells it of every change."""

    def __init__(self, kind: HeadKind, weights: Model, target: Any, plan: Plan) -> None:
        """`target` is the model's native context. `weights` may be that model's own."""
        model: Any = llama_cpp.llama_get_model(target)
        if vocabulary_size(weights.pointer) != vocabulary_size(model):
            raise EngineError(
                f"{weights.name} has another vocabulary than the model",
                "use the head that was published with this model",
            )
        self._kind, self._target = kind, target
        self.pointer = open_context(weights, plan, head=kind, target=target)
        self._outputs = Outputs(self.pointer, plan.parallel)
        self._memory: Any = llama_cpp.llama_get_memory(self.pointer)
        self._batch: Any = llama_cpp.llama_batch_ext_init(self.pointer)
        self._size: int = llama_cpp.llama_n_batch(self.pointer)
        self._has_cache = kind != "assistant"
        self._shift = int(kind == "eagle3")
        # Under M-RoPE the library lets positions jump, as they do over an image.
        mrope = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)
        self._allows_gaps = llama_cpp.llama_model_rope_type(weights.pointer) in mrope
        self._width: int = llama_cpp.llama_model_n_embd_out(weights.pointer)

        self._target_width: int = llama_cpp.llama_model_n_embd_out(model)
        # The layers whose input is read. One past the last stands for the last one's output.
        self._last: int = llama_cpp.llama_model_n_layer(model)
        self._taps = [self._last]
        if kind == "eagle3":
            layers: Any = llama_cpp.llama_model_target_layer_ids(weights.pointer)
            self._taps = layers[:3]
        for layer in self._taps:
            if layer == self._last:
                llama_cpp.llama_set_embeddings_nextn(target, True, not self._has_cache)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(target, layer, True)
        llama_cpp.llama_set_embeddings_nextn(self.pointer, True, kind != "mtp")

        # Stands for a row that is not known: the first token's, or one in a resumed prefix.
        self._blank = np.zeros(len(self._taps) * self._target_width, np.float32)
        self._backlogs = [_Backlog(0, [], [self._blank]) for _ in range(plan.parallel)]
        self._keeps_up = True
        # The last input of each slot that is being drafted for, with the head's own row for it.
        self._drafting: dict[int, _Input] = {}

    def forget(self, slot: int) -> None:
        """It holds only what the model's slot does."""

    def keep_up(self, wanted: bool) -> None:
        self._keeps_up = wanted

    def lags(self, streams: dict[int, "array[int]"]) -> dict[int, int]:
        """A stream that has more than its newest token to feed has no rows for the others."""
        return {
            slot: len(self._backlogs[slot].tokens) + 1
            for slot, tokens in streams.items()
            if self._backlogs[slot].end == len(tokens) - 1
        }

    def predict(self, streams: dict[int, "array[int]"]) -> Rows | None:
        return self._catch_up({slot: [tokens[-1]] for slot, tokens in streams.items()})

    def extend(self, tokens: dict[int, int]) -> Rows | None:
        # A head with no cache of its own drafts every token at one position.
        inputs = [
            last._replace(position=last.position + self._has_cache, token=tokens[slot])
            for slot, last in self._drafting.items()
        ]
        return self._run(inputs)

    def before_step(self, feeds: Sequence[Feed]) -> None:
        """Work off long backlogs now, and not after the step, which a first token waits for."""
        self._flush(feed.slot for feed in feeds if len(self._backlogs[feed.slot].tokens) >= FLUSH)

    def after_step(self, feeds: Sequence[Feed]) -> None:
        """Take the rows of the step that the model has just run."""
        counts = [len(feed.tokens) if self._has_cache else feed.outputs for feed in feeds]
        rows = self._hidden_rows(sum(counts))
        for feed, count in zip(feeds, counts, strict=True):
            # Copied apart, so that one slot's last row does not keep the whole step's alive.
            own, rows = [row.copy() for row in rows[:count]], rows[count:]
            backlog = self._backlogs[feed.slot]
            if self._has_cache:
                backlog.tokens += feed.tokens
                backlog.rows += own
            else:
                start = feed.position + len(feed.tokens) - len(feed.draft)
                self._backlogs[feed.slot] = _Backlog(start, feed.draft, own or [self._blank])

    def pass_over(self, slot: int, length: int) -> None:
        """The model has taken an image, and now holds `length` positions."""
        self._flush([slot])
        self._backlogs[slot] = _Backlog(length, [], [self._blank])

    def cut(self, slot: int, length: int) -> None:
        backlog = self._backlogs[slot]
        if length and length >= backlog.start:
            kept = length - backlog.start
            del backlog.tokens[kept:], backlog.rows[kept + 1 :]
        else:
            self._backlogs[slot] = _Backlog(length, [], [self._blank])
            self._trim(slot)

    def resume(self, source: int, target: int, length: int, checkpoint: memoryview | None) -> None:
        if source != target:
            # First, so that the two slots share these cells as the model's do.
            self._flush([source])
            backlog = self._backlogs[source]
            self._backlogs[target] = _Backlog(backlog.start, backlog.tokens[:], backlog.rows[:])
            self._trim(source)
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self.cut(target, length)
        if checkpoint is not None:
            self._backlogs[target].rows[-1] = np.frombuffer(checkpoint, np.float32).copy()

    def state_size(self, slot: int) -> int:
        return state_size(self.pointer, slot) + len(self._backlogs[slot].rows) * self._blank.nbytes

    def save(self, slot: int, *, checkpoint: bool) -> bytes:
        backlog = self._backlogs[slot]
        if checkpoint:
            return backlog.rows[-1].tobytes()
        self._trim(slot)
        cache = bytes(save_state(self.pointer, slot)) if self._has_cache else b""
        rows = np.array(backlog.rows).tobytes()
        return msgspec.msgpack.encode(_Saved(backlog.start, backlog.tokens, rows, cache))

    def restore(self, slot: int, state: memoryview) -> None:
        saved = msgspec.msgpack.decode(state, type=_Saved)
        rows = np.frombuffer(saved.rows, np.float32).reshape(-1, len(self._blank))
        self._backlogs[slot] = _Backlog(saved.start, saved.tokens, list(rows))
        # If its cache has no room, the head only drafts less well.
        if saved.cache:
            load_state(self.pointer, slot, memoryview(saved.cache))

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        self._outputs.close()
        llama_cpp.llama_free(self.pointer)

    def _hidden_rows(self, count: int) -> Row:
        if not count:
            return np.empty((0, len(self._blank)), np.float32)
        layers = [
            llama_cpp.llama_get_embeddings_nextn(self._target)
            if layer == self._last
            else llama_cpp.llama_get_embeddings_layer_inp(self._target, layer)
            for layer in self._taps
        ]
        return np.hstack([view(layer, count, self._target_width) for layer in layers])

    def _flush(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if self._keeps_up:
                self._catch_up({slot: []})
            else:
                backlog = self._backlogs[slot]
                backlog.skip(max(0, len(backlog.tokens) - IDLE_BACKLOG))

    def _catch_up(self, newest: dict[int, list[int]]) -> Rows | None:
        """Feed each slot's backlog, and then its newest token, if given, for a row of logits."""
        backlogs: list[_Input] = []
        outputs: list[_Input] = []
        for slot, token in newest.items():
            backlog = self._backlogs[slot]
            self._trim(slot, gap=not self._allows_gaps)
            inputs = [
                _Input(slot, at - self._shift, *pair, output=at == backlog.end)
                for at, pair in enumerate(
                    zip(backlog.tokens + token, backlog.rows, strict=False), backlog.start
                )
                if at >= self._shift and (self._has_cache or at == backlog.end)
            ]
            outputs += inputs[len(inputs) - len(token) :]
            backlogs += inputs[: len(inputs) - len(token)]
            backlog.skip(len(backlog.tokens))
        # Only an mtp head picks its outputs out of a batch, and so saves a pass over its weights.
        runs = [backlogs + outputs] if self._kind == "mtp" else [backlogs, outputs]
        # Cut from the end, so that the outputs are all in the last batch.
        size, logits = self._size, None
        batches = [
            r[max(0, end - size) : end] for r in runs for end in range(len(r), 0, -size)[::-1]
        ]
        for batch in batches:
            logits = self._run(self._encoded(batch))
            if logits is None:
                for slot in newest:
                    llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
                break
        return logits

    def _trim(self, slot: int, gap: bool = False) -> None:
        """Remove the cells of earlier drafts. With `gap`, remove all if some are missing."""
        keep = max(0, self._backlogs[slot].start - self._shift)
        if gap and llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1 < keep:
            keep = 0
        llama_cpp.llama_memory_seq_rm(self._memory, slot, keep, -1)

    def _encoded(self, inputs: list[_Input]) -> list[_Input]:
        if self._kind != "eagle3":
            return inputs
        llama_cpp.llama_batch_ext_clear(self._batch)
        # The encoder takes each row alone, but the library wants positions that follow a slot's.
        first = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1
        for index, entry in enumerate(inputs):
            llama_cpp.llama_batch_ext_add_embd(self._batch, 0, _embedding(entry.row))
            self._place(index, first + index, True)
        encode = llama_cpp.LLAMA_PROCESS_TYPE_ENCODE
        succeeded(llama_cpp.llama_process(self.pointer, encode, self._batch))
        rows = self._own_rows(len(inputs))
        return [entry._replace(row=row) for entry, row in zip(inputs, rows, strict=True)]

    def _run(self, inputs: list[_Input]) -> Rows | None:
        set_row = llama_cpp.llama_batch_ext_set_embd_state
        if self._kind == "eagle3":
            set_row = llama_cpp.llama_batch_ext_set_embd_token
        llama_cpp.llama_batch_ext_clear(self._batch)
        for index, entry in enumerate(inputs):
            llama_cpp.llama_batch_ext_add_token(self._batch, entry.slot, entry.token)
            set_row(self._batch, index, _embedding(entry.row))
            self._place(index, entry.position, entry.output)
        decode = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        step = functools.partial(llama_cpp.llama_process, self.pointer, decode, self._batch)
        outputs = [entry for entry in inputs if entry.output]
        logits = self._outputs.of(step, len(outputs), BEST_TWO)
        if outputs and logits is not None:
            rows = zip(outputs, self._own_rows(len(inputs))[-len(outputs) :], strict=True)
            self._drafting = {entry.slot: entry._replace(row=row) for entry, row in rows}
        return logits

    def _place(self, index: int, position: int, output: bool) -> None:
        pointer: Any = ctypes.byref(llama_cpp.llama_pos(position))
        llama_cpp.llama_batch_ext_set_pos(self._batch, index, pointer)
        if output:
            llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, True)

    def _own_rows(self, count: int) -> Row:
        return view(llama_cpp.llama_get_embeddings_nextn(self.pointer), count, self._width).copy()


def _embedding(row: Row) -> Any:
    return llama_cpp.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
