"""A backend in plain Python that keeps llama.cpp's rules, and asserts that callers do."""

import pickle
import zlib

import numpy as np

from fireside.runtime.engine.cache import PrefixCache
from fireside.runtime.engine.drafters.ngrams import NgramDrafter
from fireside.runtime.engine.job import Finished, Job, Piece, Started
from fireside.runtime.engine.scheduler import Scheduler
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.settings import Sampling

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


class Cell:
    def __init__(self, token, adapter):
        self.token, self.adapter = token, adapter


class FakeBackend:
    def __init__(self, slots=4, cells=4096, max_tokens=512, recurrent=False):
        self.slots, self.cells, self.max_tokens = slots, cells, max_tokens
        self.max_outputs = slots + 8
        self.rolls_back, self.needs_checkpoints = not recurrent, recurrent
        self.held = [[] for _ in range(slots)]
        self.adapter = ""
        self.steps = []

    @property
    def used(self):
        return len({id(cell) for cells in self.held for cell in cells})

    @property
    def fed(self):
        return sum(len(feed.tokens) for feeds in self.steps for feed in feeds)

    def use_adapter(self, name):
        self.adapter = name

    def decode(self, feeds):
        count = sum(len(feed.tokens) for feed in feeds)
        assert 0 < count <= self.max_tokens
        assert sum(feed.outputs for feed in feeds) <= self.max_outputs
        if self.used + count > self.cells:
            return None
        self.steps.append(feeds)
        rows = []
        for feed in feeds:
            assert min(feed.tokens) >= 0
            tokens = self._add(feed.slot, feed.position, feed.tokens)
            ends = range(len(tokens) - feed.outputs + 1, len(tokens) + 1)
            rows += [logits_after(tokens[:end], self.adapter) for end in ends]
        return np.array(rows, np.float32).reshape(-1, WIDTH)

    def decode_image(self, slot, position, image):
        if self.used + image.length > self.cells:
            return False
        self._add(slot, position, [image.token] * image.length)
        return True

    def _add(self, slot, position, tokens):
        cells = self.held[slot]
        assert position == len(cells)
        cells += [Cell(token, self.adapter) for token in tokens]
        assert {cell.adapter for cell in cells} == {self.adapter}
        return [cell.token for cell in cells]

    def cut(self, slot, length):
        assert length == 0 or self.rolls_back
        del self.held[slot][length:]

    def reach(self, slot):
        return self.saved_reach(len(self.held[slot]))

    def saved_reach(self, length):
        return 0 if self.rolls_back else length

    def resume(self, source, target, length, checkpoint):
        assert source == target or not self.held[target]
        cells = self.held[source][:length]
        assert len(cells) == length
        if length < self.reach(source):
            assert pickle.loads(checkpoint) == [(cell.token, cell.adapter) for cell in cells]
        self.held[target] = cells
        return True

    def state_size(self, slot):
        return len(self.save(slot))

    def save(self, slot, *, checkpoint=False):
        return memoryview(pickle.dumps([(cell.token, cell.adapter) for cell in self.held[slot]]))

    def restore(self, slot, state):
        assert not self.held[slot]
        cells = [Cell(*pair) for pair in pickle.loads(state)]
        if self.used + len(cells) > self.cells:
            return False
        self.held[slot] = cells
        return True


class FakeVocabulary:
    ends = frozenset({END})
    special = frozenset()

    def piece(self, token):
        return bytes([token])

    def encode(self, text):
        return list(text.encode())


class Rig:
    """A scheduler on a backend, with what each job has reported."""

    def __init__(self, backend, ram=10**9, archive=None, vocabulary=None, drafters=None):
        self.backend = backend
        self.cache = PrefixCache(backend, ram, archive)
        drafters = drafters or (lambda slot, seeded: [NgramDrafter()])
        self.scheduler = Scheduler(backend, self.cache, drafters, banned=[])
        self.vocabulary = vocabulary or FakeVocabulary()
        self.sequences, self.text, self.cached, self.finished = [], {}, {}, []

    def submit(self, prompt, max_tokens=8, *, tiles=None, endless=True, **fields):
        fields.setdefault("sampling", Sampling(temperature=0))
        job = Job(len(self.sequences), max_tokens=max_tokens, **fields)
        vocabulary = self.vocabulary
        if endless:
            vocabulary.ends = frozenset()
        sequence = Sequence(job, prompt, vocabulary, self.backend.cells - len(prompt), tiles)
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
