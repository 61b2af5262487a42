"""What a step costs with drafts in it, and which drafts give the most tokens a second."""

from typing import NamedTuple

# For each slot, the chance that its draft is accepted up to each of its tokens.
Chances = dict[int, list[float]]


class Recurrence(NamedTuple):
    """What makes drafts dearer on a model with a recurrent state."""

    # A feed of up to this many tokens after its first can be undone. After a longer one, a
    # rejection goes back to the feed's start, and the accepted tokens are fed again.
    undo: int
    # Seconds for each token that is fed again.
    replay: float
    # Feeds of unequal length cannot share a pass over the weights. Seconds for each further pass.
    extra_pass: float


class Prices(NamedTuple):
    # Seconds for a step of each size, up to the largest that fits.
    steps: list[float]
    # How many tokens each slot feeds before its draft.
    certain: dict[int, int]
    recurrence: Recurrence | None = None

    @property
    def room(self) -> int:
        """How many draft tokens a step can take."""
        return len(self.steps) - 1 - sum(self.certain.values())

    def rate(self, chances: Chances, effort: float = 0.0) -> float:
        """Expected tokens a second, if these drafts are fed and took `effort` seconds to make."""
        lengths = {slot: count + len(chances.get(slot, ())) for slot, count in self.certain.items()}
        seconds = self.steps[sum(lengths.values())] + effort
        if recurrence := self.recurrence:
            seconds += recurrence.extra_pass * (len(set(lengths.values())) - 1)
            for slot, draft in chances.items():
                if draft and lengths[slot] > recurrence.undo + 1:
                    # The tokens that are expected to be kept, but for when all of them are.
                    replayed = self.certain[slot] + sum(draft) - draft[-1] * lengths[slot]
                    seconds += recurrence.replay * replayed
        return (len(lengths) + sum(map(sum, chances.values()))) / seconds

    def best(self, chances: Chances, effort: float = 0.0) -> Chances:
        """The drafts, cut to the lengths that give the highest rate."""
        if not chances:
            return chances
        return (self._best_even if self.recurrence else self._best_uneven)(chances, effort)

    def _best_uneven(self, chances: Chances, effort: float) -> Chances:
        """Take the likeliest tokens, of whichever streams."""
        likeliest = [(chance, slot) for slot, draft in chances.items() for chance in draft]
        likeliest.sort(reverse=True)
        tokens: float = len(self.certain)
        steps = self.steps[sum(self.certain.values()) :]
        rates = [tokens / (steps[0] + effort)]
        for (chance, _), seconds in zip(likeliest, steps[1:], strict=False):
            tokens += chance
            rates.append(tokens / (seconds + effort))
        best: Chances = {}
        for chance, slot in likeliest[: rates.index(max(rates))]:
            best.setdefault(slot, []).append(chance)
        return best

    def _best_even(self, chances: Chances, effort: float) -> Chances:
        """Give all the streams that draft one length of feed."""
        options: list[Chances] = [{}]
        longest = max(self.certain[slot] + len(draft) for slot, draft in chances.items())
        for length in range(2, longest + 1):
            wanted = {slot: length - self.certain[slot] for slot in chances}
            option = {s: chances[s][:n] for s, n in wanted.items() if 0 < n <= len(chances[s])}
            if sum(map(len, option.values())) <= self.room:
                options.append(option)
        return max(options, key=lambda option: self.rate(option, effort))
