"""Runs each server on the same file, threads and context, and times requests to it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

import aiohttp

from bench.processes import (
    FIRESIDE_PROGRAM,
    POLL_INTERVAL_S,
    TIMEOUT_S,
    Process,
    free_port,
    run_command,
)
from bench.prompts import DEFAULT_SYSTEM, TEMPLATE_VARIABLES, conversation, render

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}


@dataclass(frozen=True)
class ServerConfig:
    """The settings that all servers in a comparison share."""

    # The model's name in reports. A stored file need not be named after its model.
    name: str
    model: Path
    threads: int
    # With 0, fireside chooses.
    ctx: int
    scratch: Path
    # Environment variables for fireside and llama-server.
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Reply:
    sent_at: float = field(default_factory=time.perf_counter)
    # The arrival time of each chunk of text, and then of the finish reason.
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def ttft_s(self) -> float:
        """The time to the first token."""
        return self.arrivals[0] - self.sent_at

    @property
    def total_s(self) -> float:
        return self.arrivals[-1] - self.sent_at

    @property
    def tokens_per_s(self) -> float:
        """The decode speed, from the first token on."""
        return (self.completion_tokens - 1) / (self.arrivals[-1] - self.arrivals[0])

    def add(self, chunk: dict[str, Any]) -> None:
        for choice in chunk.get("choices") or []:
            delta = choice["delta"]
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            if delta.get("content") or thought or choice.get("finish_reason"):
                self.arrivals.append(time.perf_counter())
                self.text += delta.get("content") or ""
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.completion_tokens = usage["completion_tokens"]
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


class Server:
    """A server process, which runs with its model loaded inside `async with`."""

    process: Process
    # After this long idle, the server has no deferred work left.
    idle_s = 0.2
    # Stored with the results: the server's version or flags.
    note = ""

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.home = Path(mkdtemp(dir=config.scratch))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self) -> Self:
        # Pooled connections would go stale at a restart, and a limit would queue requests here.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        self.process.stop()
        await self.http.close()

    async def start(self) -> None:
        start = time.perf_counter()
        self.process.start()
        await self.process.wait_listening(self.port)
        self.name = await self.wait_ready()
        # A warm-up, so that a server which measures its own speed has timed prefill and decode.
        self.warmup_reply = await self.chat("Hello! Tell me about the sea.", 16)
        self.startup_s = self.warmup_reply.arrivals[0] - start
        await self.wait_idle()

    async def restart(self) -> None:
        await self.wait_idle()
        self.process.stop()
        await self.start()

    async def wait_idle(self) -> None:
        await self.process.wait_idle(self.idle_s)

    async def wait_ready(self) -> str:
        """Wait for the server to offer its model, and return the name that it gives it."""
        for _ in range(round(TIMEOUT_S / POLL_INTERVAL_S)):
            try:
                async with self.http.get(f"{self.url}/v1/models") as response:
                    if response.ok:
                        return str((await response.json())["data"][0]["id"])
            except aiohttp.ClientError:
                break
            await asyncio.sleep(POLL_INTERVAL_S)
        raise self.process.error("did not load its model")

    @asynccontextmanager
    async def _request(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.http.post(self.url + route, json=body) as response:
            if not response.ok:
                raise self.process.error(f"answered {response.status}: {await response.text()}")
            yield response

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        """Send a request that is not streamed, and return its JSON."""
        async with self._request(route, body) as response:
            return await response.json()

    async def chat(
        self,
        prompt: str,
        max_tokens: int,
        system: str = DEFAULT_SYSTEM,
        reply: Reply | None = None,
        **options: object,
    ) -> Reply:
        """Stream one chat completion. Pass `reply` to observe it while it streams."""
        reply = reply or Reply()
        body = {
            "model": self.name,
            "messages": conversation(system, prompt),
            "chat_template_kwargs": TEMPLATE_VARIABLES,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._request("/v1/chat/completions", body | SAMPLING | options) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.add(json.loads(line.removeprefix(b"data: ")))
        if not reply.completion_tokens:
            raise self.process.error("ended a reply without counting its tokens")
        return reply


class Fireside(Server):
    def __init__(self, config: ServerConfig, *flags: object) -> None:
        super().__init__(config)
        command = [FIRESIDE_PROGRAM, "serve", config.model, "--port", self.port]
        command += ["--threads", config.threads, *flags]
        if config.ctx:
            command += ["--ctx", config.ctx]
        env = config.env | {"FIRESIDE_HOME": str(self.home)}
        self.process = Process(command, env, self.home / "log")
        if "--no-disk-cache" not in flags:
            # Long prompts are written to disk about a second after the last request.
            self.idle_s = 1.4


class LlamaServer(Server):
    def __init__(self, config: ServerConfig, program: Path, *flags: str) -> None:
        super().__init__(config)
        command = [program, "--model", config.model, "--host", "127.0.0.1", "--port", self.port]
        command += ["--threads", config.threads, "--ctx-size", config.ctx, *flags]
        self.process = Process(command, config.env, self.home / "log")
        self.note = f"tuned with `{' '.join(flags)}`" if flags else ""


class Ollama(Server):
    def __init__(self, config: ServerConfig, program: Path, system: str = DEFAULT_SYSTEM) -> None:
        super().__init__(config)
        self.program = program
        self.system = system
        env = {"HOME": str(self.home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        # Ollama would otherwise unload the model while the others take their turns.
        env["OLLAMA_KEEP_ALIVE"] = "-1"
        self.process = Process([program, "serve"], env, self.home / "log")

    async def wait_ready(self) -> str:
        modelfile = self.home / "Modelfile"
        if not modelfile.exists():
            # Ollama's OpenAI route takes no threads, context, top-k, min-p or penalty.
            settings = SAMPLING | {"num_thread": self.config.threads, "num_ctx": self.config.ctx}
            lines = [f"FROM {self.config.model}", f'SYSTEM """{self.system}"""']
            # One turn of the model's own template, in Ollama's syntax, or Ollama would guess.
            turn = render(self.config.model, "{{ .System }}", "{{ .Prompt }}")
            lines += ['TEMPLATE """' + turn + '{{ .Response }}"""']
            lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
            modelfile.write_text("\n".join(lines))
            await run_command([self.program, "create", "bench", "-f", modelfile], self.process.env)
        async with self.http.get(f"{self.url}/api/version") as response:
            self.note = f"Ollama {(await response.json())['version']}"
        return "bench"
