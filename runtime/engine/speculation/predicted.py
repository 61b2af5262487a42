"""A drafter that takes the likeliest tokens of a draft head or a small model, and times it."""

import time
from bisect import bisect

from fireside.runtime.engine.sampling.sampler import likeliest
from fireside.runtime.engine.speculation.drafter import Draft, Quote
from fireside.runtime.engine.timing import smoothed
from fireside.runtime.llama.backend import Predictor, Streams

# A token's grade is how many of these its logit leads the runner-up's by.
LEADS = (1.0, 3.0)
FIRST_ACCEPTANCE = (0.45, 0.75, 0.92)
# A predictor is always a few tokens behind a stream. Beyond this many, it is catching up.
USUAL_LAG = 8


class PredictedDrafter:
    """What it learns lasts across replies, or each would pay again to find that it loses."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._acceptance = list(FIRST_ACCEPTANCE)
        # Seconds for a round by its number of streams, and for each token of a catch-up.
        self._rounds: dict[int, float] = {}
        self._prefill = 0.0

    def acceptance(self, slot: int) -> list[float]:
        return self._acceptance

    def forget(self, slot: int) -> None:
        self._predictor.forget(slot)

    def keep_up(self, wanted: bool) -> None:
        self._predictor.keep_up(wanted)

    def quote(self, streams: Streams) -> Quote:
        lags = self._predictor.lags(streams)
        return Quote(list(lags), self._round(len(lags)), self._prefill * _arrears(lags))

    def draft(self, streams: Streams, drafts: dict[int, Draft]) -> None:
        streams = {slot: streams[slot] for slot in drafts}
        arrears = _arrears(self._predictor.lags(streams))
        began = time.monotonic()
        logits = self._predictor.predict(streams)
        while logits is not None:
            best, scores = likeliest(logits, 2)
            tokens = dict(zip(drafts, best[:, 0].tolist(), strict=True))
            leads = (scores[:, 0] - scores[:, 1]).tolist()
            wanted = [
                drafts[slot].add(token, bisect(LEADS, lead))
                for (slot, token), lead in zip(tokens.items(), leads, strict=True)
            ]
            self._note(time.monotonic() - began, len(drafts), arrears)
            began, arrears = time.monotonic(), 0
            # A round costs much the same for all the streams as for one.
            logits = self._predictor.extend(tokens) if any(wanted) else None

    def _round(self, streams: int) -> float:
        """A number of streams that has not been timed gets the best case, so that it is tried."""
        fewer = (seconds for count, seconds in self._rounds.items() if count < streams)
        return self._rounds.get(streams) or max(fewer, default=0.0)

    def _note(self, seconds: float, streams: int, arrears: int) -> None:
        if arrears:
            self._prefill = smoothed(
                self._prefill, max(0, seconds - self._round(streams)) / arrears
            )
        else:
            self._rounds[streams] = smoothed(self._rounds.get(streams, 0.0), seconds)


def _arrears(lags: dict[int, int]) -> int:
    return sum(lag for lag in lags.values() if lag > USUAL_LAG)
