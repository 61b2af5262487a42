"""A sequence that has a slot."""

from dataclasses import dataclass, field

from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.slots import Slot
from fireside.runtime.engine.speculation import Speculation


@dataclass(eq=False)
class Running:
    sequence: Sequence
    slot: Slot
    speculation: Speculation
    # Prompts are read in the order in which they would end if each were alone. So a short one
    # overtakes a long one, and no stream of short ones holds a long one up for ever.
    deadline: int
    # The lengths at which a batch must end, for a checkpoint or for a request that waits.
    marks: set[int] = field(default_factory=set)
    writing: bool = False
    draft: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - len(self.slot.tokens)
