"""Where to checkpoint a prompt, for models that cannot resume from an arbitrary token."""

from itertools import pairwise

from fireside.runtime.engine.scheduling.sequence import Sequence

# The next turn may render a prompt's end differently, so the last checkpoint lies this far back.
END_MARGIN_TOKENS = 32
# Each band between two of these distances from the end gets a checkpoint, for an edit or a new
# question about the same document. They are log-spaced, so an edit costs O(its distance from the
# end).
BAND_EDGES = (END_MARGIN_TOKENS, 128, 512, 2048, 8192, 32768)
# The prefill that a checkpoint must save, in tokens: one that is likely to be used, and a band's.
MIN_GAIN_LIKELY = 16
MIN_GAIN_IN_BAND = 256
# Only this much of a band is searched for a break, since every running sequence waits meanwhile.
MAX_SEARCH_TOKENS = 2048


def choose_positions(sequence: Sequence, num_cached_tokens: int, divergence: int) -> set[int]:
    """Choose the prompt lengths at which to save a checkpoint.

    `divergence` is where this prompt departs from an earlier one, as the next one may well do too.
    """
    end = sequence.num_prompt_tokens
    positions = {
        position
        for position in (end - END_MARGIN_TOKENS, divergence)
        if num_cached_tokens + MIN_GAIN_LIKELY <= position < len(sequence.tokens)
    }
    for near, far in pairwise(BAND_EDGES):
        band = range(end - near - 1, max(end - far, num_cached_tokens + MIN_GAIN_IN_BAND) - 1, -1)
        if band and divergence not in band:
            # Take the strongest break nearest the end, or with no break the band's far edge.
            best = max(band[:MAX_SEARCH_TOKENS], key=lambda at: _break_strength(sequence, at))
            positions.add(best if _break_strength(sequence, best) else band[-1])
    return positions


def _break_strength(sequence: Sequence, position: int) -> int:
    """Rate how likely a prompt is to be edited from a position on.

    The edge of a message or an image gets 3, a paragraph 2, a line 1, and anywhere else 0.
    """
    previous, token = sequence.tokens[position - 1], sequence.tokens[position]
    if previous < 0 or token < 0:
        return 0 if previous == token else 3
    if token in sequence.vocabulary.special:
        return 3
    piece = sequence.vocabulary.piece
    text = piece(max(0, sequence.tokens[position - 2])) + piece(previous)
    if not text.endswith(b"\n"):
        return 0
    return 2 if text.endswith(b"\n\n") else 1
