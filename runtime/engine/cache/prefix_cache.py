"""Lends slots to requests, and moves idle prefixes between the KV pool, RAM and the disk."""

import math
from array import array
from collections.abc import Container, Iterable

from fireside.runtime.core import hardware
from fireside.runtime.engine.cache.disk_tier import DiskEntry, DiskTier
from fireside.runtime.engine.cache.prefix import Prefix, Query, Scope, Snapshot, resumable
from fireside.runtime.engine.cache.slots import Slot, cells
from fireside.runtime.llama.backend import Backend

# Copying a state is worth it for this many tokens that are held nowhere else...
RAM_TOKENS = 64
DISK_TOKENS = 512
# ...if they are at least this share of it, since all of it is copied.
COPY_SHARE = 1 / 8
# So few tokens are not worth keeping at the price of another slot.
SHORT_TAIL = 16
MAX_CHECKPOINTS = 6

Held = Slot | Snapshot | DiskEntry


class PrefixCache:
    def __init__(self, backend: Backend, ram_limit: int, disk_tier: DiskTier | None = None) -> None:
        self.slots = [Slot(id=index) for index in range(backend.slots)]
        # The least recently used first.
        self.snapshots: list[Snapshot] = []
        self._backend = backend
        self._ram_limit = ram_limit
        self._disk_tier = disk_tier
        self._clock = 0
        self._unsaved: list[Slot] = []

    def match(self, query: Query, *, busy_only: bool = False) -> int:
        """How many of the query's tokens the KV pool could supply."""
        return self._best_slot(query, (s for s in self.slots if s.busy or not busy_only))[0]

    def match_anywhere(self, query: Query) -> int:
        """The longest match in any tier, whether or not work can go on from there."""
        everything = [*self.slots, *self._saved(query)]
        return max(held.shared(query.tokens, query.scope) for held in everything)

    def cells(self, *, busy_only: bool = False) -> int:
        """The cells in use, at one for each token. Images and windows can take more."""
        return cells(slot for slot in self.slots if slot.busy or not busy_only)

    def acquire(self, query: Query) -> Slot:
        """Lend a slot that holds all it can of the query's tokens. One must be idle."""
        length, source = self._best_slot(query, self.slots)
        if restored := self._restore(query, length):
            slot = source = restored
        elif source and length and not source.busy and len(source.tokens) - length <= SHORT_TAIL:
            slot = source
        else:
            slot = self._cheapest(spare=source if length > SHORT_TAIL else None)
            self._save(slot)
            if slot is not source:
                self._clear(slot)
        self._resume(source or slot, slot, self._usable(source or slot, query))
        slot.scope, slot.chat_id = query.scope, query.chat_id
        slot.private, slot.requested_at = query.private, query.requested_at
        slot.busy, slot.temporary_checkpoint = True, 0
        return slot

    def extend(self, slot: Slot, tokens: Iterable[int]) -> None:
        """Note tokens that the back end has added to a lent slot."""
        slot.tokens.extend(tokens)

    def drop_draft(self, slot: Slot) -> None:
        """Take out of the back end what was fed beyond `slot.tokens`. Some of those may go too."""
        del slot.tokens[self._backend.cut(slot.id, len(slot.tokens)) :]

    def rewind(self, slot: Slot, query: Query) -> None:
        """Cut a lent slot back to what it can supply of the query, whose tokens have changed."""
        if (length := self._usable(slot, query)) < len(slot.tokens):
            self._resume(slot, slot, length)

    def release(self, slot: Slot) -> None:
        self._clock += 1
        slot.busy, slot.used = False, self._clock
        if self._disk_tier and slot not in self._unsaved:
            self._unsaved.append(slot)

    def checkpoint(self, slot: Slot, *, temporary: bool = False) -> None:
        """Let later work go on from the slot's present length.

        A `temporary` checkpoint replaces the last such, so that they never crowd out a prompt's.
        """
        if temporary:
            if len(slot.tokens) in slot.checkpoints:
                return
            slot.checkpoints.pop(slot.temporary_checkpoint, None)
            slot.temporary_checkpoint = len(slot.tokens)
        slot.checkpoints[len(slot.tokens)] = self._backend.save(slot.id, checkpoint=True)
        if len(slot.checkpoints) > MAX_CHECKPOINTS:
            del slot.checkpoints[_least_useful(sorted(slot.checkpoints))]
        # Checkpoints count towards the RAM limit. Those of idle slots go first.
        for other in sorted(self.slots, key=lambda other: (other is slot, other.busy, other.used)):
            if self._trim():
                break
            other.checkpoints = {}

    def evict(self, spare: Slot | None = None) -> bool:
        """Free the cells of the idle slot that is least missed; False if there is none."""
        worth = self._worth()
        holding = [slot for slot in worth if slot.tokens and slot is not spare]
        if holding:
            slot = min(holding, key=worth.__getitem__)
            self._save(slot)
            self._clear(slot)
        return bool(holding)

    def make_room(self, count: int) -> None:
        """Evict until this many cells seem free, by the count of `cells`."""
        while count + self.cells() > self._backend.cells and self.evict():
            pass

    def persist(self) -> bool:
        """Start writing a used slot to disk, and say whether more may be left. For idle times."""
        while self._disk_tier and self._unsaved and not self._disk_tier.busy:
            if not (slot := self._unsaved.pop()).busy:
                self._save(slot, to_ram=False)
        return bool(self._unsaved)

    def close(self) -> None:
        while self._disk_tier:
            more = self.persist()
            self._disk_tier.wait()
            if not more:
                break

    def forget(self, chat_ids: Container[str] | None) -> None:
        """Drop these chats' idle prefixes from memory, or all. `disk.clear` sees to the disk."""

        def stays(prefix: Prefix) -> bool:
            return chat_ids is not None and prefix.chat_id not in chat_ids

        for slot in self.slots:
            if not slot.busy and not stays(slot):
                self._clear(slot)
        self.snapshots = list(filter(stays, self.snapshots))
        if self._disk_tier:
            self._disk_tier.refresh()

    def _saved(self, query: Query) -> list[Snapshot | DiskEntry]:
        entries = self._disk_tier.entries if self._disk_tier and not query.private else []
        return [*self.snapshots, *entries]

    def _best_slot(self, query: Query, slots: Iterable[Slot]) -> tuple[int, Slot | None]:
        """The most tokens that one of `slots` could supply, and which: an idle one in a tie."""
        found = ((self._usable(slot, query), slot) for slot in slots if slot.tokens)
        return max(found, key=lambda pair: (pair[0], not pair[1].busy), default=(0, None))

    def _usable(self, held: Held, query: Query) -> int:
        # The last token is always computed, since its logits are needed.
        return self._supplies(held, query.tokens, query.scope, len(query.tokens) - 1)

    def _supplies(self, held: Held, tokens: "array[int]", scope: Scope, most: int) -> int:
        """How many of `tokens`, up to `most`, work could go on from with `held`."""
        shared = min(held.shared(tokens, scope), most)
        shortest_resumable = (
            self._backend.shortest_resumable(held.id)
            if isinstance(held, Slot)
            else held.shortest_resumable
        )
        return resumable(shared, shortest_resumable, held.checkpoints)

    def _resume(self, source: Slot, slot: Slot, length: int) -> None:
        direct = length >= self._backend.shortest_resumable(source.id)
        checkpoint = None if direct else source.checkpoints.get(length)
        while length and not self._backend.resume(source.id, slot.id, length, checkpoint):
            self._clear(slot)
            if slot is source or not self.evict(spare=source):
                return
        if length:
            slot.become(source, length)
        else:
            self._clear(slot)

    def _restore(self, query: Query, in_pool: int) -> Slot | None:
        """Bring a state back from RAM or disk, if that beats what the pool has."""
        saved = self._saved(query)
        gains = {held: self._usable(held, query) - in_pool for held in saved}
        worthwhile = [held for held in saved if _worth_copying(gains[held], held, RAM_TOKENS // 2)]
        if not worthwhile:
            return None
        best = max(worthwhile, key=gains.__getitem__)
        if len(best.tokens) + self.cells(busy_only=True) > self._backend.cells:
            return None
        if isinstance(best, Snapshot):
            self.snapshots.remove(snapshot := best)
        elif not self._disk_tier or not (read := self._disk_tier.read(best)):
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
        slot.tokens, slot.scope = snapshot.tokens[:], snapshot.scope
        slot.checkpoints = dict(snapshot.checkpoints)
        # The slot is about to lose the tail that this request does not share.
        tail = len(snapshot.tokens) - in_pool - gains[best]
        if isinstance(best, Snapshot) and _worth_copying(tail, snapshot, RAM_TOKENS):
            self.snapshots.append(snapshot)
            self._trim()
        return slot

    def _cheapest(self, spare: Slot | None = None) -> Slot:
        """The idle slot that is least missed: `spare` only if there is no other."""
        worth = self._worth()
        return min(worth, key=lambda slot: (slot is spare, worth[slot]))

    def _worth(self) -> dict[Slot, float]:
        """For each idle slot, the tokens that only it holds, discounted by their age.

        So a long conversation outlasts many short requests, but not for ever.
        """
        worth = {slot: -1.0 for slot in self.slots if not slot.busy}
        # In sorted order, the slot that shares most with another is one of its two neighbours.
        order = sorted(
            (slot for slot in self.slots if slot.tokens),
            key=lambda slot: (slot.scope, slot.tokens.tobytes()),
        )
        for place, slot in enumerate(order):
            if not slot.busy:
                neighbours = order[max(0, place - 1) : place] + order[place + 1 : place + 2]
                worth[slot] = self._unique(slot, neighbours) / (1 + self._clock - slot.used)
        return worth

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
        disk_tier = self._disk_tier if self._suits_disk(slot, size) else None
        if not (to_ram or disk_tier) or size > hardware.free_memory() // 2:
            return
        state = self._backend.save(slot.id)
        snapshot = Snapshot(
            tokens=slot.tokens[:],
            scope=slot.scope,
            chat_id=slot.chat_id,
            state=state,
            shortest_resumable=self._backend.shortest_resumable_saved(len(slot.tokens)),
            checkpoints=dict(slot.checkpoints),
        )
        if disk_tier:
            outdated = [old for old in disk_tier.entries if self._outdates(snapshot, old)]
            disk_tier.add(snapshot, slot.requested_at, outdated)
        if to_ram:
            kept = [old for old in self.snapshots if not self._outdates(snapshot, old)]
            self.snapshots = [*kept, snapshot]
            self._trim()

    def _suits_disk(self, slot: Slot, size: int) -> bool:
        tier = self._disk_tier
        # A writer that is behind is given no more, or snapshots would pile up in memory.
        if not tier or tier.busy or slot.private or len(slot.tokens) < DISK_TOKENS:
            return False
        tier.refresh()
        gain = self._unique(slot, tier.entries)
        return _worth_copying(gain, slot, DISK_TOKENS) and size <= tier.limit()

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
        tokens, scope = prefix.tokens, prefix.scope
        supplied = ((self._supplies(held, tokens, scope, len(tokens)), held) for held in others)
        # A saved state is not brought back for a small part of it.
        usable = (n for n, held in supplied if isinstance(held, Slot) or _worth_copying(n, held, 0))
        return len(tokens) - max(usable, default=0)

    def _outdates(self, new: Snapshot, old: Prefix) -> bool:
        """Whether `old` holds too little beyond `new` to be worth its space."""
        return not _worth_copying(self._unique(old, [new]), old, RAM_TOKENS)


def _least_useful(checkpoints: list[int]) -> int:
    """Of all but the last checkpoint, the one that is expected to spare the least prefill.

    It spares the gap to the one before it, when a prompt diverges before the one after it. That is
    taken to be as likely at each order of magnitude of the distance from the end.
    """
    end = checkpoints[-1] + SHORT_TAIL
    triples = zip([0, *checkpoints], checkpoints, checkpoints[1:], strict=False)
    spared = {at: (at - low) * math.log((end - at) / (end - high)) for low, at, high in triples}
    return min(spared, key=spared.__getitem__)


def _worth_copying(gain: int, prefix: Prefix, least: int) -> bool:
    return gain >= max(least, COPY_SHARE * len(prefix.tokens))
