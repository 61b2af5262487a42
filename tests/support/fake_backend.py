"""A backend in plain Python that keeps llama.cpp's rules, and asserts that callers do."""

import pickle
import random
import sys
import zlib
from types import SimpleNamespace

import numpy as np

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.scheduling.scheduler import Scheduler
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.engine.speculation.predicted import PredictedDrafter
from fireside.runtime.engine.speculation.rule import Speculation
from fireside.runtime.ipc.jobs import Finished, Job, Piece, Started
from fireside.runtime.llama.backend import Shortlist

WIDTH = 24
END = 0


def logits_after(tokens, adapter):
    """Depends on every token, so a wrong cell shows; and often repeats, so drafts are accepted."""
    noise = np.random.default_rng(zlib.crc32(repr((tokens, adapter)).encode()))
    row = noise.normal(size=WIDTH).astype(np.float32)
    row[1 + tokens[-1] * 7 % (WIDTH - 1)] += 4
    row[END] -= 1
    return row


def cheap_drafts(pace, streams, most):
    """In place of `Pace.costs`: a machine on which a step costs much the same at any size."""
    return [1 + 0.01 * size for size in range(most + 1)]


def text(seed, length):
    chance = random.Random(seed)
    return [chance.randrange(1, WIDTH) for _ in range(length)]


def image(token=-1, length=20, cells=None):
    return SimpleNamespace(token=token, length=length, cells=cells or length)


class Position:
    """One position of a slot. An image's first also holds the cells that outnumber them."""

    def __init__(self, token, adapter, cells=1):
        self.token, self.adapter, self.cells = token, adapter, cells


KINDS = ["full", "window", "recurrent"]
WINDOW = 24


class FakeBackend:
    """`kind` is its cache's: full attention, a sliding window, or a recurrent state."""

    def __init__(self, slots=4, cells=4096, max_tokens=512, kind="full", undo=0):
        self.slots, self.cells, self.max_tokens, self.kind = slots, cells, max_tokens, kind
        self.max_outputs = slots + 8
        self.recurrent, self.needs_checkpoints = kind == "recurrent", kind != "full"
        self.undo = undo
        self.held = [[] for _ in range(slots)]
        # For each slot, the first position whose cell in the window's layers is not yet recycled.
        self.oldest = [0] * slots
        self.adapter = ""
        self.steps = []
        self.refused = 0

    @property
    def positions(self):
        return {position for held in self.held for position in held}

    @property
    def used(self):
        return sum(position.cells for position in self.positions)

    @property
    def fed(self):
        return sum(len(feed.tokens) for feeds in self.steps for feed in feeds)

    def use_adapter(self, name):
        self.adapter = name

    def decode(self, feeds, wanted=None):
        count = sum(len(feed.tokens) for feed in feeds)
        assert 0 < count <= self.max_tokens
        assert sum(feed.outputs for feed in feeds) <= self.max_outputs
        if not self._has_room(count):
            return None
        self.steps.append(feeds)
        rows = []
        for feed in feeds:
            assert min(feed.tokens) >= 0
            tokens = self._add(feed.slot, feed.position, feed.tokens)
            ends = range(len(tokens) - feed.outputs + 1, len(tokens) + 1)
            rows += [logits_after(tokens[:end], self.adapter) for end in ends]
        logits = np.array(rows, np.float32).reshape(-1, WIDTH)
        # As on a GPU, where it holds back all that was not asked for.
        if not wanted or wanted.best > WIDTH:
            return logits
        tokens = logits.argpartition(-wanted.best)[:, -wanted.best :]
        whole = {row: logits[row] for row in wanted.whole}
        return Shortlist(tokens, np.take_along_axis(logits, tokens, 1), whole)

    def decode_image(self, slot, position, image):
        if not self._has_room(image.cells):
            return False
        self._add(slot, position, [image.token] * image.length)
        self.held[slot][position].cells += image.cells - image.length
        return True

    def _has_room(self, count):
        fits = self.used + count <= self.cells
        self.refused += not fits
        return fits

    def _add(self, slot, position, tokens):
        held = self.held[slot]
        assert position == len(held)
        if self.kind == "window":
            assert self.oldest[slot] <= _window_start(position), "the window has lost cells"
            self.oldest[slot] = _window_start(position)
        held += [Position(token, self.adapter) for token in tokens]
        assert {each.adapter for each in held} == {self.adapter}
        return [each.token for each in held]

    def cut(self, slot, length):
        if self.recurrent and length:
            [feed] = [feed for feed in self.steps[-1] if feed.slot == slot]
            assert 0 < len(self.held[slot]) - length <= len(feed.draft)
            if len(feed.tokens) > self.undo + 1:
                length = feed.position
        del self.held[slot][length:]
        if not length:
            self.oldest[slot] = 0
        return length

    def shortest_resumable(self, slot):
        if self.kind == "window":
            return self.oldest[slot] and self.oldest[slot] + WINDOW - 1
        return self.shortest_resumable_saved(len(self.held[slot]))

    def shortest_resumable_saved(self, length):
        whole = self.kind == "full" or (self.kind == "window" and length < WINDOW)
        return 0 if whole else length

    def resume(self, source, target, length, checkpoint):
        assert source == target or not self.held[target]
        held = self.held[source][:length]
        assert len(held) == length
        oldest = self.oldest[source]
        if length < self.shortest_resumable(source):
            assert checkpoint == _state(held)
            oldest = _window_start(length)
        self.held[target], self.oldest[target] = held, oldest
        return True

    def state_size(self, slot):
        return len(self.save(slot))

    def save(self, slot, *, checkpoint=False):
        return _state(self.held[slot])

    def restore(self, slot, state):
        assert not self.held[slot]
        held = [Position(*fields) for fields in pickle.loads(state)]
        if not self._has_room(sum(position.cells for position in held)):
            return False
        self.held[slot], self.oldest[slot] = held, _window_start(len(held))
        return True


def _window_start(position):
    return max(0, position - WINDOW + 1)


def _state(held):
    fields = [(each.token, sys.intern(each.adapter), each.cells) for each in held]
    return memoryview(pickle.dumps(fields))


class NoDrafts(NgramDrafter):
    def draft(self, streams, drafts):
        pass


class FakeVocabulary:
    ends = frozenset({END})
    special = frozenset()

    def piece(self, token):
        return bytes([token])

    def encode(self, text):
        return list(text.encode())

    def literal(self, text, spaced=True):
        return self.encode(text)


class Rig:
    """A scheduler on a backend, with what each job has reported."""

    def __init__(
        self,
        backend,
        ram=10**9,
        disk_tier=None,
        vocabulary=None,
        ngrams=True,
        predictor=None,
        banned=(),
    ):
        self.backend = backend
        self.cache = PrefixCache(backend, ram, disk_tier)
        costly = PredictedDrafter(predictor) if predictor else None
        speculation = Speculation(NgramDrafter() if ngrams else NoDrafts(), costly)
        self.scheduler = Scheduler(backend, self.cache, speculation, list(banned))
        self.vocabulary = vocabulary or FakeVocabulary()
        self.sequences, self.text, self.cached, self.finished = [], {}, {}, []

    def submit(self, prompt, max_tokens=8, *, tiles=None, endless=True, **fields):
        fields.setdefault("sampling", Sampling(temperature=0))
        job = Job(len(self.sequences), max_tokens=max_tokens, **fields)
        vocabulary = self.vocabulary
        if endless:
            vocabulary.ends = frozenset()
        extra = sum(tile.cells - tile.length for tile in (tiles or {}).values())
        room = self.backend.cells - len(prompt) - extra
        sequence = Sequence(job, prompt, vocabulary, room, tiles)
        self.sequences.append(sequence)
        self.text[job.id] = b""
        self.scheduler.add(sequence)
        return job.id

    def step(self):
        self.scheduler.admit()
        self.scheduler.step()
        for report in self.scheduler.reports():
            match report:
                case Piece():
                    assert report.id not in self.finished
                    self.text[report.id] += report.data
                case Started():
                    self.cached[report.id] = report.cached_tokens
                case Finished():
                    self.finished.append(report.id)

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.idle:
                return
        raise AssertionError("the scheduler is stuck")

    def ask(self, prompt, max_tokens=8, **fields):
        job = self.submit(prompt, max_tokens, **fields)
        self.drain()
        return job

    def reply(self, job):
        sequence = self.sequences[job]
        return sequence.tokens[sequence.prompt_length :].tolist()
