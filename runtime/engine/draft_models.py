"""Find and load a draft model: a draft head, or a standalone smaller model."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.errors import EngineError, FiresideError, InvalidRequest
from fireside.runtime.engine.speculation.standalone import StandaloneDraftModel
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.head import Head
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.placement.explain import explain_unused_head
from fireside.runtime.store.header import Header, HeadKind, read_header
from fireside.templates.events import Notice

# A cap on a standalone draft model's KV cache, which can cost as much a token as the target's.
DRAFT_CTX = 8192


class HeadFile(NamedTuple):
    kind: HeadKind
    # The model's own file, if the head is in it.
    path: Path


def find_head(load: Load, header: Header) -> tuple[HeadFile | None, list[Notice]]:
    """Find the head that `--draft` names, or without that flag the model's own, and warnings."""
    path, options = Path(load.path), load.options
    if options.draft:
        draft = Path(options.draft)
        if not read_header(draft).is_head:
            return None, []
        return _separate_head(draft, header, load.public_name), []
    # With RPC workers, each draft step of a head would cross the network.
    if options.workers or header.embeds:
        return None, []
    if header.head_kind:
        return HeadFile(header.head_kind, path), []
    if not load.head:
        return None, []
    try:
        return _separate_head(Path(load.head), header, load.public_name), []
    except FiresideError as error:
        return None, [explain_unused_head(error)]


def load_head(file: HeadFile, model: Model, context: Context, plan: Plan) -> Head:
    weights = model if file.path == model.path else Model(file.path, single_device_plan(plan))
    context.head = Head(file.kind, weights, context.pointer, plan)
    return context.head


def load_standalone(
    path: Path, name: str, target_vocab: Vocabulary, plan: Plan
) -> StandaloneDraftModel | None:
    """Load a standalone draft model. Returns None if it is recurrent, and so cannot roll back."""
    plan = structs.replace(
        single_device_plan(plan), kv_cells=min(plan.ctx, DRAFT_CTX), max_rollback=0, head=False
    )
    model = Model(path, plan)
    draft_vocab = Vocabulary(model.pointer)
    # Models of one family pad their vocabularies to different sizes.
    vocab_size = min(draft_vocab.size, target_vocab.size)
    num_differing = sum(
        draft_vocab.piece(token) != target_vocab.piece(token) for token in range(vocab_size)
    )
    if num_differing + abs(draft_vocab.size - target_vocab.size) > vocab_size // 500:
        raise InvalidRequest(
            f"{path.name} cannot draft for {name}: their vocabularies differ "
            f"({draft_vocab.size:,} and {target_vocab.size:,} tokens, "
            f"{num_differing:,} of them unlike)",
            "pass --draft a smaller model of the same family",
        )
    if model.recurrent:
        model.close()
        return None
    context = Context(model, plan)
    context.warm_up()
    return StandaloneDraftModel(context, vocab_size)


def single_device_plan(plan: Plan) -> Plan:
    """Put all layers on the plan's last local GPU, or on the CPU, to avoid hops between devices."""
    device = tuple(name for name in plan.devices if not name.startswith("RPC"))[-1:]
    gpu_layers = 999 if device else 0
    return structs.replace(
        plan,
        devices=device,
        split=(),
        gpu_layers=gpu_layers,
        cpu_expert_layers=0,
        expert_cache_bytes=0,
    )


def _separate_head(path: Path, model: Header, name: str) -> HeadFile:
    """Check a head in a file of its own, since one made for another model could abort llama.cpp."""
    head = read_header(path)
    if not head.head_kind or not head.drafts_for(model):
        raise EngineError(
            f"{path.name} is no draft head for {name}",
            "use the head that was published with this model",
        )
    return HeadFile(head.head_kind, path)
