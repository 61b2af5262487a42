"""Where to checkpoint a prompt, for models that cannot resume from any token they like."""

from itertools import pairwise

from fireside.runtime.engine.scheduling.sequence import Sequence

# The next turn may render a prompt's very end otherwise, so the last checkpoint lies this far back.
MARGIN = 32
# Between each two of these distances from the end lies one more, for a new question about the same
# document, or an edit. What is prefilled again is so at most a few times what has changed.
DISTANCES = (MARGIN, 128, 512, 2048, 8192, 32768)
# The tokens of prefill that a checkpoint must spare: one that is likely to be used, and the others.
WORTH_LIKELY, WORTH_OTHERS = 16, 256
# How much of a band is searched for a break, since every stream waits for the search.
SEARCHED = 2048


def positions(sequence: Sequence, cached: int, shared: int) -> set[int]:
    """`shared` is where this prompt diverged from an earlier one, as the next may well do too."""
    end = sequence.prompt_length
    found = {
        at for at in (end - MARGIN, shared) if cached + WORTH_LIKELY <= at < len(sequence.tokens)
    }
    for near, far in pairwise(DISTANCES):
        band = range(end - near - 1, max(end - far, cached + WORTH_OTHERS) - 1, -1)
        if band and shared not in band:
            # The strongest break nearest the end, or with none the band's far edge.
            best = max(band[:SEARCHED], key=lambda at: _break(sequence, at))
            found.add(best if _break(sequence, best) else band[-1])
    return found


def _break(sequence: Sequence, at: int) -> int:
    """How surely something new starts at a position: 0 for not at all.

    Special tokens frame a message. Its parts are images, or texts with a line break between them.
    """
    before, token = sequence.tokens[at - 1], sequence.tokens[at]
    if before < 0 or token < 0:
        return 3 * (before != token)
    if token in sequence.vocabulary.special:
        return 3
    piece = sequence.vocabulary.piece
    text = piece(max(0, sequence.tokens[at - 2])) + piece(before)
    return text.endswith(b"\n") + text.endswith(b"\n\n")
