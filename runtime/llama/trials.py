"""What a model needs: its weights from its header, and its contexts from the library's log."""

import contextlib
import re
from pathlib import Path
from typing import Any

import llama_cpp
from msgspec import structs

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import DRAFT_ROWS, Plan
from fireside.runtime.llama import kernels
from fireside.runtime.llama.head import FLUSH
from fireside.runtime.llama.library import captured_log
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.native import open_context
from fireside.runtime.llama.shortlist import work_space
from fireside.runtime.placement.sizes import Cost, SlotCost, Weights
from fireside.runtime.placement.weights import is_nextn, layered
from fireside.runtime.store.header import Header, read_header

# Even a trial keeps books on each cell, so the cost of a larger pool is scaled from this one.
LARGEST_TRIAL = 2**20


class Trials:
    """A model that allocates nothing, on which contexts are opened to see what they would take."""

    def __init__(self, path: Path, header: Header, kv_type: str, gpu: tuple[str, ...]) -> None:
        self._header = header
        self._base = Plan(0, 0, 0, 1, kv_type, devices=gpu, gpu_layers=999, head=bool(header.head))
        self._costs: dict[Plan, Cost] = {}
        try:
            self._model = Model(path, self._base, trial=True)
        except EngineError as error:
            # Ollama names its files so.
            if not path.name.startswith("sha256-"):
                raise
            raise EngineError(
                error.cause.replace(path.name, "this model of Ollama's"),
                "Ollama keeps many models in a form that only it can load. "
                "Get one from the hub: fireside pull OWNER/REPO, or a short name",
                private=error.private,
            ) from None
        self._head, self._head_header = self._model, header

    def add_head(self, path: Path) -> None:
        """Raises if the library cannot run this draft head with the model."""
        if path != self._model.path:
            self._head_header = read_header(path)
            self._head = Model(path, structs.replace(self._base, head=True), trial=True)
            self.cost(self._base.batch, 1, 0, True)

    def cost(self, pool: int, parallel: int, undo: int, head: bool) -> Cost:
        if pool > LARGEST_TRIAL:
            largest = self.cost(LARGEST_TRIAL, parallel, undo, head)
            return Cost(*(part * pool // LARGEST_TRIAL for part in largest))
        plan = structs.replace(self._base, ctx=pool, pool=pool, parallel=parallel, undo=undo)
        plan = structs.replace(plan, head=head)
        if self._header.embeds:
            # As in Embedder, a batch holds a whole input.
            plan = structs.replace(plan, batch=pool)
        if plan not in self._costs:
            with contextlib.ExitStack() as stack:
                context, log = self._open(stack, self._model, plan, embeddings=self._header.embeds)
                cost = logged_cost(log)
                if not self._header.embeds:
                    rows = parallel + DRAFT_ROWS + head * parallel
                    cost = cost._replace(device=cost.device + work_space(self._model, plan, rows))
                self._costs[plan] = self._with_head(stack, context, plan, cost) if head else cost
        return self._costs[plan]

    def slot_cost(self) -> SlotCost:
        window = self._model.window
        if self._header.embeds or not (self._model.recurrent or window):
            return SlotCost()
        plan = structs.replace(self._base, pool=max(window, self._base.batch), parallel=1, undo=1)
        with contextlib.ExitStack() as stack:
            context, log = self._open(stack, self._model, plan)
            # Some architectures cannot undo, and the library then keeps no copy.
            undo = llama_cpp.llama_n_rs_seq(context)
        state = sum(_sizes(log, "llama_memory_recurrent: size")) // (1 + undo)
        caches = re.findall(r" {2}SWA KV cache.*?: size = *([\d.]+) MiB \( *(\d+) cells", log, re.S)
        cells = sum(int(float(mib) * 2**20 * window / int(count)) for mib, count in caches)
        return SlotCost(state + cells, state * undo)

    def close(self) -> None:
        for model in {self._head, self._model}:
            model.close()

    def _with_head(self, stack: contextlib.ExitStack, target: Any, plan: Plan, cost: Cost) -> Cost:
        header = self._head_header
        _, log = self._open(stack, self._head, plan, head=header.head, target=target)
        own = logged_cost(log)
        # Gemma's head logs the model's cache, which it only reads.
        device = own.device + (0 if header.head == "assistant" else own.cache)
        # Hidden rows wait for the head in each slot, and in the outputs of both contexts.
        width = self._header.width * (3 if header.head == "eagle3" else 1)
        host = own.host + 4 * width * (plan.parallel * FLUSH + 3 * plan.batch)
        device += sum(size for name, size in header.tensors.items() if is_nextn(header, name))
        if self._head is not self._model:
            weights = weights_of(header)
            device += sum(weights.layers)
            host += weights.embeddings - (0 if plan.devices or weights.packed else weights.tied)
        return Cost(cost.cache, cost.device, cost.host + host, device)

    @staticmethod
    def _open(stack: contextlib.ExitStack, model: Model, plan: Plan, **how: Any) -> tuple[Any, str]:
        with captured_log() as log:
            context = open_context(model, plan, **how)
        stack.callback(llama_cpp.llama_free, context)
        return context, "".join(log)


def weights_of(header: Header) -> Weights:
    packed = not header.embeds and kernels.packs(header.types.get("token_embd.weight"))
    return layered(header)._replace(packed=packed)


def logged_cost(log: str) -> Cost:
    # One line for each back end, the CPU's last.
    device, *host = _sizes(log, "compute buffer size") or [0]
    cache = sum(_sizes(log, r"(?:: |, )size"))
    return Cost(cache, device, sum(host) + sum(_sizes(log, "output buffer size")))


def _sizes(log: str, pattern: str) -> list[int]:
    return [int(float(mib) * 2**20) for mib in re.findall(pattern + r" = *([\d.]+) MiB", log)]
