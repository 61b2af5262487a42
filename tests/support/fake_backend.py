"""A backend in plain Python that follows llama.cpp's rules, and asserts that its callers do."""

import math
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
from fireside.runtime.engine.speculation.greedy import GreedyDrafter
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.engine.speculation.speculator import Speculator
from fireside.runtime.ipc.jobs import Finished, Job, Piece, Started
from fireside.runtime.ipc.messages import TaskResult
from fireside.runtime.llama.backend import TopKLogits

VOCAB_SIZE = 24
EOS = 0


def logits_after(tokens, adapter):
    """The fake model's logits.

    They depend on every token, so a wrong cell shows, and favor a cycle, so drafts are accepted.
    """
    noise = np.random.default_rng(zlib.crc32(repr((tokens, adapter)).encode()))
    row = noise.normal(size=VOCAB_SIZE).astype(np.float32)
    row[1 + tokens[-1] * 7 % (VOCAB_SIZE - 1)] += 4
    row[EOS] -= 1
    return row


def flat_step_costs(step_times, num_seqs, max_tokens):
    """Replaces `StepTimes.costs` with a step time that barely grows with the batch size."""
    return [1 + 0.01 * size for size in range(max_tokens + 1)]


def random_tokens(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(1, VOCAB_SIZE) for _ in range(length)]


def image_chunk(token=-1, num_positions=20, num_cells=None):
    return SimpleNamespace(
        token=token, num_positions=num_positions, num_cells=num_cells or num_positions
    )


class Position:
    """One position of a slot. An image's first position also counts its extra cells."""

    def __init__(self, token, adapter, size=1):
        self.token, self.adapter, self.size = token, adapter, size


CACHE_KINDS = ["full", "window", "recurrent"]
WINDOW = 24


class FakeBackend:
    """`kind` is the kind of cache: full attention, a sliding window, or a recurrent state."""

    def __init__(
        self, num_slots=4, num_cells=4096, max_batch_tokens=512, kind="full", max_rollback=0
    ):
        self.num_slots, self.num_cells = num_slots, num_cells
        self.max_batch_tokens, self.kind = max_batch_tokens, kind
        self.max_outputs = num_slots + 8
        self.recurrent, self.needs_checkpoints = kind == "recurrent", kind != "full"
        self.max_rollback = max_rollback
        self.contents = [[] for _ in range(num_slots)]
        # For each slot, the first position whose cell in the window's layers is not yet recycled.
        self.window_start = [0] * num_slots
        self.adapter = ""
        self.steps = []
        self.num_refusals = 0
        # How many cells the machine has memory for.
        self.cache_in_ram, self.num_ram_cells = True, math.inf

    @property
    def positions(self):
        return {position for contents in self.contents for position in contents}

    @property
    def num_used_cells(self):
        return sum(position.size for position in self.positions)

    @property
    def num_fed_tokens(self):
        return sum(len(feed.tokens) for feeds in self.steps for feed in feeds)

    def reserve_memory(self, slots, num_tokens):
        return self.num_used_cells + num_tokens <= self.num_ram_cells

    def release_memory(self):
        pass

    def use_adapter(self, name):
        self.adapter = name

    def decode(self, feeds, request=None):
        count = sum(len(feed.tokens) for feed in feeds)
        assert 0 < count <= self.max_batch_tokens
        assert sum(feed.num_outputs for feed in feeds) <= self.max_outputs
        if not self._can_allocate(count):
            return None
        self.steps.append(feeds)
        rows = []
        for feed in feeds:
            assert min(feed.tokens) >= 0
            tokens = self._add(feed.slot, feed.position, feed.tokens)
            ends = range(len(tokens) - feed.num_outputs + 1, len(tokens) + 1)
            rows += [logits_after(tokens[:end], self.adapter) for end in ends]
        logits = np.array(rows, np.float32).reshape(-1, VOCAB_SIZE)
        # Like a GPU, return only the logits that were requested.
        if not request or request.top_k > VOCAB_SIZE:
            return logits
        tokens = logits.argpartition(-request.top_k)[:, -request.top_k :]
        full_rows = {row: logits[row] for row in request.full_rows}
        return TopKLogits(tokens, np.take_along_axis(logits, tokens, 1), full_rows)

    def decode_image(self, slot, position, image):
        if not self._can_allocate(image.num_cells):
            return False
        self._add(slot, position, [image.token] * image.num_positions)
        self.contents[slot][position].size += image.num_cells - image.num_positions
        return True

    def _can_allocate(self, count):
        fits = self.num_used_cells + count <= self.num_cells
        if not fits:
            self.num_refusals += 1
        return fits

    def _add(self, slot, position, tokens):
        contents = self.contents[slot]
        assert position == len(contents)
        if self.kind == "window":
            assert self.window_start[slot] <= _window_start(position), "the window has lost cells"
            self.window_start[slot] = _window_start(position)
        contents += [Position(token, self.adapter) for token in tokens]
        assert {each.adapter for each in contents} == {self.adapter}
        return [each.token for each in contents]

    def truncate(self, slot, length):
        if self.recurrent and length:
            [feed] = [feed for feed in self.steps[-1] if feed.slot == slot]
            assert 0 < len(self.contents[slot]) - length <= len(feed.draft)
            if len(feed.tokens) > self.max_rollback + 1:
                length = feed.position
        del self.contents[slot][length:]
        if not length:
            self.window_start[slot] = 0
        return length

    def shortest_resumable(self, slot):
        if self.kind == "window":
            return self.window_start[slot] and self.window_start[slot] + WINDOW - 1
        return self.shortest_resumable_saved(len(self.contents[slot]))

    def shortest_resumable_saved(self, length):
        has_all_cells = self.kind == "full" or (self.kind == "window" and length < WINDOW)
        return 0 if has_all_cells else length

    def resume(self, source, target, length, checkpoint):
        assert source == target or not self.contents[target]
        contents = self.contents[source][:length]
        assert len(contents) == length
        window_start = self.window_start[source]
        if length < self.shortest_resumable(source):
            assert checkpoint == _state(contents)
            window_start = _window_start(length)
        self.contents[target], self.window_start[target] = contents, window_start
        return True

    def state_size(self, slot):
        return len(self.save(slot))

    def save(self, slot, *, checkpoint=False):
        return _state(self.contents[slot])

    def restore(self, slot, state):
        assert not self.contents[slot]
        contents = [Position(*fields) for fields in pickle.loads(state)]
        num_cells = sum(position.size for position in contents)
        if not (self.reserve_memory([slot], num_cells) and self._can_allocate(num_cells)):
            return False
        self.contents[slot], self.window_start[slot] = contents, _window_start(len(contents))
        return True


def _window_start(position):
    return max(0, position - WINDOW + 1)


def _state(contents):
    fields = [(each.token, sys.intern(each.adapter), each.size) for each in contents]
    return memoryview(pickle.dumps(fields))


class NullDrafter(NgramDrafter):
    def draft(self, tokens_by_slot, drafts):
        pass


class FakeVocabulary:
    stop_tokens = frozenset({EOS})
    special = frozenset()

    def piece(self, token):
        return bytes([token])

    def encode(self, text):
        return list(text.encode())

    def tokenize_literal(self, text, spaced=True):
        return self.encode(text)


class Rig:
    """A test rig: a scheduler on a backend, and what each job has reported, by job id."""

    def __init__(
        self,
        backend,
        max_ram_bytes=10**9,
        disk_tier=None,
        vocabulary=None,
        ngrams=True,
        draft_model=None,
        banned=(),
        on_workers=False,
    ):
        self.backend = backend
        self.cache = PrefixCache(backend, max_ram_bytes, disk_tier, on_workers=on_workers)
        model_drafter = GreedyDrafter(draft_model) if draft_model else None
        speculator = Speculator(NgramDrafter() if ngrams else NullDrafter(), model_drafter)
        self.scheduler = Scheduler(backend, self.cache, speculator, list(banned))
        self.vocabulary = vocabulary or FakeVocabulary()
        self.sequences, self.text, self.cached, self.finished = [], {}, {}, []
        self.failures = {}

    def submit(self, prompt, max_tokens=8, *, images=None, endless=True, **fields):
        """Queue a job, and return its id. An `endless` one ignores the stop tokens."""
        fields.setdefault("sampling", Sampling(temperature=0))
        job = Job(len(self.sequences), max_tokens=max_tokens, **fields)
        vocabulary = self.vocabulary
        if endless:
            vocabulary.stop_tokens = frozenset()
        extra_cells = sum(
            chunk.num_cells - chunk.num_positions for chunk in (images or {}).values()
        )
        num_free_cells = self.backend.num_cells - len(prompt) - extra_cells
        sequence = Sequence(job, prompt, vocabulary, num_free_cells, images)
        self.sequences.append(sequence)
        self.text[job.id] = b""
        self.scheduler.add(sequence)
        return job.id

    def step(self):
        self.scheduler.admit()
        self.scheduler.step()
        for report in self.scheduler.take_reports():
            match report:
                case Piece():
                    assert report.id not in self.finished
                    self.text[report.id] += report.data
                case Started():
                    self.cached[report.id] = report.cached_tokens
                case Finished():
                    self.finished.append(report.id)
                case TaskResult():
                    self.failures[report.id] = report.value

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.idle:
                return
        raise AssertionError("the scheduler is stuck")

    def ask(self, prompt, max_tokens=8, **fields):
        """Run a job to its end, and return its id."""
        job = self.submit(prompt, max_tokens, **fields)
        self.drain()
        return job

    def reply(self, job):
        sequence = self.sequences[job]
        return sequence.tokens[sequence.num_prompt_tokens :].tolist()
