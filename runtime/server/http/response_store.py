"""The Responses API's store: recent responses and their inputs, in memory, for each caller."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from fireside.runtime.core.callers import Caller

MAX_STORED_BYTES = 128 * 2**20
# The estimated size of Python's objects and dict entries for each item and each response.
OVERHEAD_BYTES = 512


@dataclass(eq=False, slots=True)
class _Node:
    """An item in a trie of conversations, so that each turn of a chat adds only what is new."""

    parent: "_Node | None"
    item: bytes
    # The number of its children, plus the number of responses that end with it.
    references: int = 0


class _Entry(NamedTuple):
    body: bytes
    last: _Node
    output_ids: list[str]


class _CallerResponses:
    """One caller's responses, in LRU order."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        # Each output item by its id, with the id of its response.
        self.outputs: dict[str, tuple[str, bytes]] = {}
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def add(self, id: str, body: bytes, inputs: list[bytes], outputs: dict[str, bytes]) -> None:
        node = None
        for item in [*inputs, *outputs.values()]:
            node = self._child(node, item)
        assert node
        node.references += 1
        self.entries[id] = _Entry(body, node, list(outputs))
        self.outputs |= {item_id: (id, item) for item_id, item in outputs.items()}
        self.size_bytes += len(body) + OVERHEAD_BYTES

    def touch(self, id: str) -> _Entry | None:
        if id in self.entries:
            self.entries.move_to_end(id)
        return self.entries.get(id)

    def remove(self, id: str) -> None:
        entry = self.entries.pop(id)
        self.size_bytes -= len(entry.body) + OVERHEAD_BYTES
        for item_id in entry.output_ids:
            del self.outputs[item_id]
        node: _Node | None = entry.last
        while node:
            node.references -= 1
            if node.references:
                break
            del self._nodes[node.parent, node.item]
            self.size_bytes -= len(node.item) + OVERHEAD_BYTES
            node = node.parent

    def _child(self, parent: _Node | None, item: bytes) -> _Node:
        if (parent, item) not in self._nodes:
            self._nodes[parent, item] = _Node(parent, item)
            self.size_bytes += len(item) + OVERHEAD_BYTES
            if parent:
                parent.references += 1
        return self._nodes[parent, item]


class ResponseStore:
    """Holds bodies and items as JSON. Another caller's id is treated as one that does not exist."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._callers: dict[Caller, _CallerResponses] = {}
        # Large requests are decoded, and large replies encoded, on a thread.
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return sum(responses.size_bytes for responses in self._callers.values())

    def add(
        self, caller: Caller, id: str, body: bytes, inputs: list[bytes], outputs: dict[str, bytes]
    ) -> None:
        """Store a response. Eviction takes from the largest caller, so a flood hurts only them."""
        with self._lock:
            self._remove(caller, id)
            self._callers.setdefault(caller, _CallerResponses()).add(id, body, inputs, outputs)
            while self.size_bytes > self._max_bytes:
                largest = max(self._callers, key=lambda each: self._callers[each].size_bytes)
                self._remove(largest, next(iter(self._callers[largest].entries)))

    def remove(self, caller: Caller, id: str) -> bool:
        """Remove a response, if it exists. Its items stay while a later response uses them."""
        with self._lock:
            return self._remove(caller, id)

    def body(self, caller: Caller, id: str) -> bytes | None:
        with self._lock:
            entry = self._responses_of(caller).touch(id)
        return entry.body if entry else None

    def conversation(self, caller: Caller, id: str) -> list[bytes]:
        """A response's input items and then its output items, or nothing if it is not stored."""
        with self._lock:
            entry = self._responses_of(caller).touch(id)
        if not entry:
            return []
        nodes = [entry.last]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return [node.item for node in reversed(nodes)]

    def item(self, caller: Caller, item_id: str) -> bytes | None:
        with self._lock:
            responses = self._responses_of(caller)
            if item_id not in responses.outputs:
                return None
            id, item = responses.outputs[item_id]
            responses.touch(id)
            return item

    def _responses_of(self, caller: Caller) -> _CallerResponses:
        return self._callers.get(caller) or _CallerResponses()

    def _remove(self, caller: Caller, id: str) -> bool:
        responses = self._responses_of(caller)
        if id not in responses.entries:
            return False
        responses.remove(id)
        if not responses.entries:
            del self._callers[caller]
        return True
