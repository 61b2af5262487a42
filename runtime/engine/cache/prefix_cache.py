"""The prefix cache: it gives each sequence a slot that already holds all it can of its tokens.

Idle slots keep their tokens. When the pool needs their room they go to RAM, and long ones go to
disk as well.
"""

from array import array
from collections.abc import Iterable

from fireside.runtime import machine
from fireside.runtime.engine.archive import Archive, Entry
from fireside.runtime.engine.backend import Backend
from fireside.runtime.engine.prefix import Prefix, Snapshot, resumable
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.slots import Slot, cells

# Copying a state is worth it for this many tokens that are held nowhere else...
RAM_TOKENS = 64
DISK_TOKENS = 512
# ...if they are at least this share of it, since all of it is copied.
COPY_SHARE = 1 / 8
# Losing a tail this short is better than taking another slot.
SHORT_TAIL = 16
MAX_CHECKPOINTS = 4

Held = Slot | Snapshot | Entry


class PrefixCache:
    def __init__(self, backend: Backend, ram_limit: int, archive: Archive | None = None) -> None:
        self.slots = [Slot(id=index) for index in range(backend.slots)]
        # The least recently used first.
        self.snapshots: list[Snapshot] = []
        self._backend = backend
        self._ram_limit = ram_limit
        self._archive = archive
        self._clock = 0
        self._unsaved: list[Slot] = []

    def longest(self, sequence: Sequence, slots: Iterable[Slot]) -> tuple[int, Slot | None]:
        """How many of a sequence's tokens the best of `slots` could supply, and which it is."""
        found = ((self._usable(slot, sequence), slot) for slot in slots if slot.tokens)
        return max(found, key=lambda pair: (pair[0], not pair[1].busy), default=(0, None))

    def shared(self, sequence: Sequence) -> int:
        """The longest match anywhere, whether or not work can go on from there."""
        everything = [*self.slots, *self._saved(sequence)]
        return max(held.shared(sequence.tokens, sequence.job.adapter) for held in everything)

    def acquire(self, sequence: Sequence) -> Slot:
        """Take a slot for a sequence. One must be idle."""
        length, source = self.longest(sequence, self.slots)
        if restored := self._restore(sequence, length):
            slot = source = restored
        elif source and length and not source.busy and len(source.tokens) - length <= SHORT_TAIL:
            slot = source
        else:
            slot = self._cheapest(spare=source if length else None)
            self._save(slot)
            if slot is not source:
                self._clear(slot)
        self._resume(source or slot, slot, self._usable(source or slot, sequence))
        job = sequence.job
        slot.adapter, slot.chat_id, slot.private = job.adapter, job.chat_id, not job.disk_cache
        slot.busy = True
        return slot

    def release(self, slot: Slot) -> None:
        self._clock += 1
        slot.busy, slot.used = False, self._clock
        if self._archive and slot not in self._unsaved:
            self._unsaved.append(slot)

    def checkpoint(self, slot: Slot) -> None:
        """Let later work go on from the slot's present length."""
        slot.checkpoints[len(slot.tokens)] = self._backend.save(slot.id, checkpoint=True)
        if len(slot.checkpoints) > MAX_CHECKPOINTS:
            # Drop the one that saves the least reading over the one before it.
            lengths = sorted(slot.checkpoints)
            gaps = {
                at: at - before for before, at in zip([0, *lengths], lengths[:-1], strict=False)
            }
            del slot.checkpoints[min(gaps, key=gaps.__getitem__)]
        # Checkpoints lie in RAM too. Those of idle slots go first.
        for other in sorted(self.slots, key=lambda other: (other is slot, other.busy, other.used)):
            if self._trim():
                break
            other.checkpoints = {}

    def evict(self, spare: Slot | None = None) -> bool:
        """Free the cells of the idle slot that is least missed; False if there is none."""
        holding = [
            slot for slot in self.slots if slot.tokens and not slot.busy and slot is not spare
        ]
        if holding:
            slot = min(holding, key=self._worth)
            self._save(slot)
            self._clear(slot)
        return bool(holding)

    def make_room(self, count: int) -> None:
        """Evict until this many cells seem free. Images and windows can take more than is known."""
        while count + cells(self.slots) > self._backend.cells and self.evict():
            pass

    def persist(self) -> bool:
        """Start writing a used slot to disk, and say whether more may be left. For idle times."""
        while self._archive and self._unsaved and not self._archive.busy:
            if not (slot := self._unsaved.pop()).busy:
                self._save(slot, to_ram=False)
        return bool(self._unsaved)

    def close(self) -> None:
        while self._archive:
            more = self.persist()
            self._archive.wait()
            if not more:
                break

    def forget(self, chat_id: str | None) -> None:
        for slot in self.slots:
            if chat_id in (None, slot.chat_id):
                slot.private = True
                if not slot.busy:
                    self._clear(slot)
        self.snapshots = [saved for saved in self.snapshots if chat_id not in (None, saved.chat_id)]
        if self._archive:
            self._archive.forget(chat_id)

    def _saved(self, sequence: Sequence) -> list[Snapshot | Entry]:
        entries = self._archive.entries if self._archive and sequence.job.disk_cache else []
        return [*self.snapshots, *entries]

    def _usable(self, held: Held, sequence: Sequence) -> int:
        # The last token is always computed, since its logits are needed.
        return self._supplies(held, sequence.tokens, sequence.job.adapter, len(sequence.tokens) - 1)

    def _supplies(self, held: Held, tokens: "array[int]", adapter: str, most: int) -> int:
        """How many of `tokens`, up to `most`, work could go on from with `held`."""
        shared = min(held.shared(tokens, adapter), most)
        reach = self._backend.reach(held.id) if isinstance(held, Slot) else held.reach
        return resumable(shared, reach, held.checkpoints)

    def _resume(self, source: Slot, slot: Slot, length: int) -> None:
        direct = length >= self._backend.reach(source.id)
        checkpoint = None if direct else source.checkpoints.get(length)
        while length and not self._backend.resume(source.id, slot.id, length, checkpoint):
            self._clear(slot)
            if slot is source or not self.evict(spare=source):
                return
        if length:
            slot.become(source, length)
        else:
            self._clear(slot)

    def _restore(self, sequence: Sequence, in_pool: int) -> Slot | None:
        """Bring a state back from RAM or disk, if that beats what the pool has."""
        saved = self._saved(sequence)
        gains = {held: self._usable(held, sequence) - in_pool for held in saved}
        worthwhile = [held for held in saved if _worth_copying(gains[held], held, RAM_TOKENS // 2)]
        if not worthwhile:
            return None
        best = max(worthwhile, key=gains.__getitem__)
        if len(best.tokens) + cells(slot for slot in self.slots if slot.busy) > self._backend.cells:
            return None
        if isinstance(best, Snapshot):
            self.snapshots.remove(snapshot := best)
        elif not self._archive or not (read := self._archive.read(best)):
            return None
        else:
            snapshot = read
        slot = self._cheapest()
        self._save(slot)
        self._clear(slot)
        self.make_room(len(snapshot.tokens))
        while not self._backend.restore(slot.id, snapshot.state):
            self._clear(slot)
            if not self.evict():
                return None
        slot.tokens, slot.adapter = snapshot.tokens[:], snapshot.adapter
        slot.checkpoints = dict(snapshot.checkpoints)
        # The slot is about to lose the tail that this sequence does not share.
        tail = len(snapshot.tokens) - in_pool - gains[best]
        if isinstance(best, Snapshot) and _worth_copying(tail, snapshot, RAM_TOKENS):
            self.snapshots.append(snapshot)
            self._trim()
        return slot

    def _cheapest(self, spare: Slot | None = None) -> Slot:
        """The idle slot that is least missed: `spare` only if there is no other."""
        idle = [slot for slot in self.slots if not slot.busy]
        return min(idle, key=lambda slot: (slot is spare, self._worth(slot)))

    def _worth(self, slot: Slot) -> float:
        """The tokens that only this slot holds, discounted by their age.

        So a long conversation outlasts many short requests, but not for ever.
        """
        others = (other for other in self.slots if other is not slot and other.tokens)
        return self._unique(slot, others) / (1 + self._clock - slot.used) if slot.tokens else -1

    def _clear(self, slot: Slot) -> None:
        self._backend.cut(slot.id, 0)
        slot.become(slot, 0)

    def _save(self, slot: Slot, *, to_ram: bool = True) -> None:
        """Copy a slot's state to RAM and to disk, where it would add enough to each."""
        if len(slot.tokens) < RAM_TOKENS:
            return
        size = self._backend.state_size(slot.id) + sum(map(len, slot.checkpoints.values()))
        held: list[Held] = [*(other for other in self.slots if other is not slot), *self.snapshots]
        to_ram = (
            to_ram
            and size <= self._ram_limit
            and _worth_copying(self._unique(slot, held), slot, RAM_TOKENS)
        )
        archive = self._archive
        # A writer that is behind is given no more, or snapshots would pile up in memory.
        if archive and (
            slot.private
            or archive.busy
            or not _worth_copying(self._unique(slot, archive.entries), slot, DISK_TOKENS)
            or size > archive.limit()
        ):
            archive = None
        if not (to_ram or archive) or size > machine.free_memory() // 2:
            return
        state = self._backend.save(slot.id)
        snapshot = Snapshot(
            tokens=slot.tokens[:],
            adapter=slot.adapter,
            chat_id=slot.chat_id,
            state=state,
            reach=self._backend.saved_reach(len(slot.tokens)),
            checkpoints=dict(slot.checkpoints),
        )
        if archive:
            archive.add(snapshot, [old for old in archive.entries if self._outdates(snapshot, old)])
        if to_ram:
            kept = [old for old in self.snapshots if not self._outdates(snapshot, old)]
            self.snapshots = [*kept, snapshot]
            self._trim()

    def _trim(self) -> bool:
        """Drop the oldest snapshots until RAM is within its limit; False if that is not enough."""
        checkpoints = {
            id(state): len(state) for s in self.slots for state in s.checkpoints.values()
        }
        excess = sum(checkpoints.values()) + sum(s.size for s in self.snapshots) - self._ram_limit
        while excess > 0 and self.snapshots:
            excess -= self.snapshots.pop(0).size
        return excess <= 0

    def _unique(self, prefix: Prefix, others: Iterable[Held]) -> int:
        """How many tokens at the end of `prefix` none of the others could supply."""
        tokens, adapter = prefix.tokens, prefix.adapter
        supplied = (self._supplies(other, tokens, adapter, len(tokens)) for other in others)
        return len(tokens) - max(supplied, default=0)

    def _outdates(self, new: Snapshot, old: Prefix) -> bool:
        """Whether `old` holds too little beyond `new` to be worth its space."""
        return not _worth_copying(self._unique(old, [new]), old, RAM_TOKENS)


def _worth_copying(gain: int, prefix: Prefix, least: int) -> bool:
    return gain >= max(least, COPY_SHARE * len(prefix.tokens))
