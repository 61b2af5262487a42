"""Finding and loading what predicts a model's tokens for drafts: a head, or a small model."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.errors import EngineError, FiresideError, InvalidRequest
from fireside.runtime.engine.speculation.small_model import SmallModel
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.head import Head
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.placement.explain import unused_head
from fireside.runtime.store.header import Header, HeadKind, read_header
from fireside.templates.events import Notice

# A draft model's cache can cost as much for each token as the large one's.
DRAFT_CTX = 8192


class HeadFile(NamedTuple):
    kind: HeadKind
    # The model's own file, if the head is in it.
    path: Path


def find_head(load: Load, header: Header) -> tuple[HeadFile | None, list[Notice]]:
    """The head that `--draft` names, else the model's own, unless `--draft` names a small model."""
    path, options = Path(load.path), load.options
    if options.draft:
        draft = Path(options.draft)
        return _beside(draft, header, load.name) if read_header(draft).is_head else None, []
    # Each round of a head would cross the network.
    if options.workers or header.embeds:
        return None, []
    if header.head:
        return HeadFile(header.head, path), []
    try:
        return _beside(Path(load.head), header, load.name) if load.head else None, []
    except FiresideError as error:
        return None, [unused_head(error)]


def load_head(file: HeadFile, model: Model, context: Context, plan: Plan) -> Head:
    weights = model if file.path == model.path else Model(file.path, local(plan))
    context.head = Head(file.kind, weights, context.pointer, plan)
    return context.head


def load_small_model(path: Path, name: str, ours: Vocabulary, plan: Plan) -> SmallModel | None:
    """None for a model with a recurrent state, which could not take back a draft of its own."""
    plan = structs.replace(local(plan), pool=min(plan.ctx, DRAFT_CTX), undo=0, head=False)
    model = Model(path, plan)
    theirs = Vocabulary(model.pointer)
    # Models of one family pad their vocabularies to different sizes.
    size = min(theirs.size, ours.size)
    differing = sum(theirs.piece(token) != ours.piece(token) for token in range(size))
    if differing + abs(theirs.size - ours.size) > size // 500:
        raise InvalidRequest(
            f"{path.name} cannot draft for {name}: their vocabularies differ "
            f"({theirs.size:,} and {ours.size:,} tokens, {differing:,} of them unlike)",
            "pass --draft a smaller model of the same family",
        )
    if model.recurrent:
        model.close()
        return None
    context = Context(model, plan)
    context.warm_up()
    return SmallModel(context, size)


def local(plan: Plan) -> Plan:
    """All on the local GPU that has the last layers, if any: each hop to a worker costs time."""
    device = tuple(name for name in plan.devices if not name.startswith("RPC"))[-1:]
    return structs.replace(
        plan, devices=device, split=(), gpu_layers=999 * len(device), cpu_experts=0, expert_cache=0
    )


def _beside(path: Path, model: Header, name: str) -> HeadFile:
    """A head in a file of its own. One made for another model could abort the library."""
    head = read_header(path)
    if not head.head or not head.drafts_for(model):
        raise EngineError(
            f"{path.name} is no draft head for {name}",
            "use the head that was published with this model",
        )
    return HeadFile(head.head, path)
