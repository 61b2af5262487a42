"""`fireside ps`: the loaded models, and where their layers are."""

import typer
from msgspec import to_builtins

from fireside.cli import client
from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, table, warn
from fireside.runtime.core import units
from fireside.runtime.core.status import DeviceShare, ModelStatus
from fireside.runtime.ipc import discovery

commands = typer.Typer()


@commands.command()
def ps(as_json: AsJson = False) -> None:
    """Show the loaded models, where their layers are, and the server's HTTP address."""
    models = client.ps()
    if as_json:
        print_json([_to_json(model) for model in models])
        return
    for url in discovery.api_urls().values():
        note(f"serving on {url}")
    if not models:
        note("no model is loaded")
        return
    rows = [["NAME", "DEVICE", "MEMORY", "CONTEXT", "REQUESTS", "DRAFT HEAD"]]
    rows += [row for model in models for row in _rows(model)]
    print(*table(rows), sep="\n", flush=True)
    for model in models:
        if slowdown := model.activity.slowdown:
            warn(slowdown.text)


def _to_json(model: ModelStatus) -> dict[str, object]:
    fields: dict[str, object] = to_builtins(model)
    del fields["type"]
    return fields | {"memory": model.memory, "memory_used": model.memory_used}


def _memory(shares: list[DeviceShare]) -> str:
    """What is in use now, of what a full cache would take."""
    full = sum(share.memory for share in shares)
    used = full - sum(share.unused for share in shares)
    return " of ".join(dict.fromkeys([units.size(used), units.size(full)]))


def _rows(model: ModelStatus) -> list[list[str]]:
    activity = model.activity
    requests = f"{activity.running} running, {activity.queued} queued"
    if not activity.running + activity.queued:
        requests = f"idle for {model.idle_seconds:.0f} s"
        if model.keep_alive is not None:
            requests += f" of {model.keep_alive:g}"
    memory, head = _memory(model.shares), "yes" if model.draft_head else "no"
    rows = [[model.name, model.device, memory, f"{model.ctx:,}", requests, head]]
    if len(model.shares) > 1:
        rows += [
            [f"  {share.layers} layers", share.device, _memory([share]), "", "", ""]
            for share in model.shares
        ]
    return rows
