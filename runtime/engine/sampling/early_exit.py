"""Early exit from a thought, once the model is confident of its answer.

At a pause in the thought it is made to state a trial answer, whose probability is its confidence.
This is DEER (Yang et al., 2025, arXiv 2504.15895), with the answer's joint probability for their
mean, so that most trials can be given up at their first token.
"""

import math
from collections.abc import Callable

from fireside.runtime.engine.sampling.logit_probe import LogitProbe
from fireside.runtime.engine.sampling.sampler import log_softmax

# Reasoning models end their own thoughts with this. After a plainer cue they begin a sentence.
TRIAL_PROMPT = "**Final Answer**\n\\boxed{"
MAX_TRIAL_TOKENS = 12
# A trial costs about three steps, so there are at least this many tokens between two.
MIN_GAP_TOKENS = 32


def is_pause(text: str, tokens_since_trial: int) -> bool:
    """Whether a trial answer is due: at a paragraph's end, and not too soon after the last."""
    return tokens_since_trial >= MIN_GAP_TOKENS and text.endswith("\n\n")


class TrialAnswer:
    def __init__(self, min_confidence: float) -> None:
        self._min_logprob = math.log(min_confidence)
        self._text = ""
        self._logprob = 0.0

    def add(self, text: str, logprob: float) -> bool | None:
        """Add the top token, and return whether the model is confident, or None if unknown."""
        before, self._text = self._text, self._text + text
        # The closing brace comes in many tokens, so its own probability says nothing.
        if self._text.count("}") > self._text.count("{"):
            return bool(before.strip())
        self._logprob += logprob
        return None if self._logprob >= self._min_logprob else False


def is_confident(
    min_confidence: float, prompt: list[int], piece: Callable[[int], bytes]
) -> LogitProbe[bool]:
    """Decode a trial answer greedily after `prompt`, the tokens of `TRIAL_PROMPT`."""
    tokens, trial = prompt[:], TrialAnswer(min_confidence)
    for _ in range(MAX_TRIAL_TOKENS):
        logprobs = log_softmax((yield tokens))
        tokens.append(best := int(logprobs.argmax()))
        verdict = trial.add(piece(best).decode(errors="replace"), float(logprobs[best]))
        if verdict is not None:
            return verdict
    return False
