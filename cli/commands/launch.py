"""`fireside launch`: a coding agent, started on a local model."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fireside.cli import client
from fireside.cli.agents import AGENTS, Agent, render
from fireside.cli.models.choose import default_model
from fireside.cli.models.names import complete_model, ensure_model
from fireside.cli.options.groups import Load, expand_groups
from fireside.cli.terminal.output import note, warn
from fireside.cli.terminal.plain import wait_for_model
from fireside.cli.turn import loading
from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest, NotFound
from fireside.runtime.core.status import ModelStatus

# Agents reserve a quarter of the context for the reply, up to this.
MAX_REPLY_TOKENS = 32_000

commands = typer.Typer()


class PassthroughCommand(TyperCommand):
    """Keeps what follows `--` apart. The parser would take its first word for MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["agent_args"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])


@commands.command(cls=PassthroughCommand)
@expand_groups
def launch(
    context: typer.Context,
    name: Annotated[
        str,
        typer.Argument(metavar="AGENT", help=", ".join(AGENTS), autocompletion=lambda: [*AGENTS]),
    ],
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="Left out, the one that `fireside chat` would use.",
            autocompletion=complete_model,
        ),
    ] = None,
    *,
    load: Load,
) -> None:
    """Start a coding agent on a local model. Whatever follows `--` goes to the agent.

    The agent's own settings stay as they are, and its exit status becomes this command's.

    Examples:
      fireside launch opencode gpt-oss
      fireside launch claude qwen3.6:35b --ctx 131072
      fireside launch codex gpt-oss -- exec 'Make the tests pass'
    """
    agent, program = _find_agent(name)
    model = ensure_model(model or default_model())
    request = loading.load_request(model, load)
    status = wait_for_model(client.load(request))
    with client.endpoint(request) as endpoint, tempfile.TemporaryDirectory() as folder:
        note(f"{name} on {endpoint.model}, with a context of {status.ctx:,} tokens")
        if status.ctx < agent.min_ctx:
            warn(f"{name} needs a context of {agent.min_ctx:,}; pass --ctx {agent.min_ctx}")
        file = Path(folder, "settings.json")
        variables = _model_variables(status) | {"file": str(file)}
        variables |= {"url": endpoint.url, "key": endpoint.key, "model": endpoint.model}
        file.write_text(render(agent.file, variables), encoding="utf-8")
        args = [render(arg, variables) for arg in agent.args] + context.meta["agent_args"]
        command, env = system.program_command([program, *args])
        env |= {variable: render(value, variables) for variable, value in agent.env.items()}
        start = partial(subprocess.Popen, command, env=os.environ | _bypass_proxies() | env)
        raise typer.Exit(system.run_in_foreground(start))


def _find_agent(name: str) -> tuple[Agent, str]:
    if not (agent := AGENTS.get(name)):
        raise InvalidRequest(f"there is no agent named {name!r}", f"choose {', '.join(AGENTS)}")
    if not (program := system.find_program(name)):
        raise NotFound(f"{name} is not installed, or not on the PATH", f"run `{agent.install}`")
    return agent, program


def _model_variables(status: ModelStatus) -> dict[str, object]:
    reply = min(status.ctx // 4, MAX_REPLY_TOKENS)
    return {
        "ctx": status.ctx,
        "reply": reply,
        "prompt": status.ctx - reply,
        "thinks": status.thinks,
        "vision": status.vision,
        "inputs": ["text", "image"] if status.vision else ["text"],
    }


def _bypass_proxies() -> dict[str, str]:
    """The variables that keep an agent from sending loopback requests to the user's HTTP proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = hosts if hosts == "*" else ",".join(filter(None, [hosts, "127.0.0.1"]))
    return {"no_proxy": direct, "NO_PROXY": direct}
