"""Predict a decode step's throughput with given drafts, and choose the best draft lengths."""

from typing import NamedTuple

# Each slot's `Draft.accept_probs`. A shorter list stands for a draft that is cut to that length.
AcceptProbs = dict[int, list[float]]


class RecurrentCosts(NamedTuple):
    """The extra costs of verifying drafts on a model with a recurrent state."""

    # How many draft tokens can be rolled back. A rejection in a longer feed restores the state
    # from before the feed, and the accepted tokens are then computed again.
    max_rollback: int
    # Computing one such token again.
    replay_token_s: float
    # Feeds of unequal length cannot share a forward pass, and each further pass takes this long.
    extra_pass_s: float


class CostModel(NamedTuple):
    """The time that the next decode step would take, as a function of its drafts."""

    # Indexed by the number of tokens in the batch, up to the largest batch that fits.
    step_s: list[float]
    # The tokens that each slot feeds before its draft: its last sampled one, and any forced ones.
    num_uncomputed: dict[int, int]
    recurrent: RecurrentCosts | None = None

    @property
    def max_draft_tokens(self) -> int:
        """How many draft tokens fit in the batch, over all slots."""
        return len(self.step_s) - 1 - sum(self.num_uncomputed.values())

    def throughput(self, drafts: AcceptProbs, drafting_s: float = 0.0) -> float:
        """Expected tokens a second, if these drafts take `drafting_s` to make and are verified."""
        feed_lengths = {
            slot: count + len(drafts.get(slot, ())) for slot, count in self.num_uncomputed.items()
        }
        seconds = self.step_s[sum(feed_lengths.values())] + drafting_s
        if recurrent := self.recurrent:
            seconds += recurrent.extra_pass_s * (len(set(feed_lengths.values())) - 1)
            for slot, probs in drafts.items():
                if probs and feed_lengths[slot] > recurrent.max_rollback + 1:
                    # The tokens that are kept are replayed, unless the whole draft is accepted.
                    expected_kept = self.num_uncomputed[slot] + sum(probs)
                    expected_replayed = expected_kept - probs[-1] * feed_lengths[slot]
                    seconds += recurrent.replay_token_s * expected_replayed
        # Each sequence gets one sampled token, plus its accepted draft tokens.
        return (len(feed_lengths) + sum(map(sum, drafts.values()))) / seconds

    def trim_drafts(self, drafts: AcceptProbs, drafting_s: float = 0.0) -> AcceptProbs:
        """Cut the drafts to the lengths that give the highest throughput."""
        if not drafts:
            return drafts
        if self.recurrent:
            return self._trim_to_one_length(drafts, drafting_s)
        return self._trim_by_probability(drafts, drafting_s)

    def _trim_by_probability(self, drafts: AcceptProbs, drafting_s: float) -> AcceptProbs:
        """Keep the best number of tokens, taking the most probable first from any slot."""
        # Probabilities only fall along a draft, so this order keeps a prefix of each.
        ranked = [(prob, slot) for slot, probs in drafts.items() for prob in probs]
        ranked.sort(reverse=True)
        expected_tokens: float = len(self.num_uncomputed)
        # Both lists are indexed by the number of draft tokens.
        step_s = self.step_s[sum(self.num_uncomputed.values()) :]
        throughputs = [expected_tokens / (step_s[0] + drafting_s)]
        for (prob, _), seconds in zip(ranked, step_s[1:], strict=False):
            expected_tokens += prob
            throughputs.append(expected_tokens / (seconds + drafting_s))
        trimmed: AcceptProbs = {}
        for prob, slot in ranked[: throughputs.index(max(throughputs))]:
            trimmed.setdefault(slot, []).append(prob)
        return trimmed

    def _trim_to_one_length(self, drafts: AcceptProbs, drafting_s: float) -> AcceptProbs:
        """Give all slots that draft the same feed length, so that they share a forward pass."""
        options: list[AcceptProbs] = [{}]
        longest = max(self.num_uncomputed[slot] + len(probs) for slot, probs in drafts.items())
        for feed_length in range(2, longest + 1):
            lengths = {slot: feed_length - self.num_uncomputed[slot] for slot in drafts}
            option = {s: drafts[s][:n] for s, n in lengths.items() if 0 < n <= len(drafts[s])}
            if sum(map(len, option.values())) <= self.max_draft_tokens:
                options.append(option)
        return max(options, key=lambda option: self.throughput(option, drafting_s))
