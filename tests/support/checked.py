"""A test rig on llama.cpp, whose logits can be compared with those of a fresh context."""

import numpy as np

from fireside.runtime.engine.draft_models import load_head
from fireside.runtime.ipc.plan import MAX_DRAFT_ROWS
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.vocabulary import Vocabulary
from tests.support.fake_backend import Rig
from tests.support.placements import plan


class LogitCheckRig(Rig):
    """Records each row of logits that a token was chosen from."""

    def __init__(
        self, model, slots, kv_cells=2048, max_rollback=0, head=None, kv_type="f16", **options
    ):
        fields = {"max_rollback": max_rollback, "use_draft_head": bool(head), "kv_type": kv_type}
        load_plan = plan(model.place, slots, kv_cells, **fields)
        context = Context(model, load_plan)
        if head:
            options["draft_model"] = load_head(head, model, context, load_plan)
        decode = context.decode

        def decode_with_full_rows(feeds, request=None):
            all_rows = range(sum(feed.num_outputs for feed in feeds))
            return decode(feeds, request and request._replace(full_rows=all_rows))

        context.decode = decode_with_full_rows
        super().__init__(context, vocabulary=Vocabulary(model.pointer), **options)
        self.model, self.rows = model, {}

    def submit(self, *arguments, **fields):
        job = super().submit(*arguments, **fields)
        sequence, rows = self.sequences[job], self.rows.setdefault(job, [])
        advance = sequence.advance
        sequence.advance = lambda row, sampled: (rows.append(row.copy()), advance(row, sampled))
        return job

    def error(self, job, change=None):
        """Return the largest difference between a job's logits and those of a fresh context.

        `change` is the position of a token to corrupt, to show that the comparison can fail.
        """
        sequence = self.sequences[job]
        tokens = sequence.tokens[:-1].tolist()
        if change is not None:
            tokens[change] ^= 1
        cold = Context(self.model, plan(self.model.place))
        start = sequence.num_prompt_tokens - 1
        for position in range(0, start, 128):
            cold.decode([Feed(0, position, tokens[position : min(start, position + 128)], 0)])
        rows = []
        for position in range(start, len(tokens), MAX_DRAFT_ROWS):
            run = tokens[position : position + MAX_DRAFT_ROWS]
            rows += list(cold.decode([Feed(0, position, run, len(run))]).copy())
        cold.close()
        return np.abs(np.array(rows) - np.array(self.rows[job])).max()
