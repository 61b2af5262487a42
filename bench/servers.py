"""Each server on the same file, threads and context, and the one way that all are asked."""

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
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from bench.processes import FIRESIDE_PROGRAM, PATIENCE, POLL, Process, call, free_port
from bench.texts import ASSISTANT, vocabulary

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}


@dataclass(frozen=True)
class Load:
    """What every server in a race is given."""

    # For the tables, since a stored model's file need not be named after it.
    name: str
    model: Path
    threads: int
    ctx: int
    scratch: Path
    # For the environments of fireside and llama-server.
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    # When each piece of the reply came, and last its end.
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0

    @property
    def wait(self) -> float:
        """Seconds to the first token."""
        return self.arrivals[0] - self.sent

    @property
    def seconds(self) -> float:
        return self.arrivals[-1] - self.sent

    @property
    def speed(self) -> float:
        """Tokens a second after the first."""
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])

    def add(self, chunk: dict[str, Any]) -> None:
        for choice in chunk.get("choices") or []:
            delta = choice["delta"]
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            if delta.get("content") or thought or choice.get("finish_reason"):
                self.arrivals.append(time.perf_counter())
                self.text += delta.get("content") or ""
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)


class Server:
    """Runs, with its model loaded, inside `async with`."""

    process: Process
    # Seconds of idleness after which the server has no work put off.
    quiet = 0.2
    # What a reader of the figures must know about this server.
    about = ""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.home = Path(mkdtemp(dir=load.scratch))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self) -> Self:
        # Kept connections would outlive a restart, and a limit would queue requests on our side.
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
        began = time.perf_counter()
        self.process.start()
        await self.process.listening(self.port)
        self.name = await self.ready()
        # Long enough for a server that learns its own speed to have seen both kinds of step.
        self.greeting = await self.ask("Hello! Tell me about the sea.", 16)
        self.seconds_to_load = self.greeting.arrivals[0] - began
        await self.settle()

    async def restart(self) -> None:
        await self.settle()
        self.process.stop()
        await self.start()

    async def settle(self) -> None:
        await self.process.settle(self.quiet)

    async def ready(self) -> str:
        """Wait for the server to offer its model, and return the name that it gives it."""
        for _ in range(round(PATIENCE / POLL)):
            try:
                async with self.http.get(f"{self.url}/v1/models") as response:
                    if response.ok:
                        return str((await response.json())["data"][0]["id"])
            except aiohttp.ClientError:
                break
            await asyncio.sleep(POLL)
        raise self.process.failure("did not load its model")

    @asynccontextmanager
    async def _posted(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.http.post(self.url + route, json=body) as response:
            if not response.ok:
                raise self.process.failure(f"answered {response.status}: {await response.text()}")
            yield response

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        """One whole reply."""
        async with self._posted(route, body) as response:
            return await response.json()

    async def ask(
        self,
        prompt: str,
        tokens: int,
        system: str = ASSISTANT,
        reply: Reply | None = None,
        **options: object,
    ) -> Reply:
        """Stream one reply. Pass `reply` to watch it grow."""
        reply = reply or Reply()
        body = {
            "model": self.name,
            "messages": [
                {"role": "system", "content": system},
                {"role": "user", "content": prompt},
            ],
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._posted("/v1/chat/completions", body | SAMPLING | options) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.add(json.loads(line.removeprefix(b"data: ")))
        if not reply.tokens:
            raise self.process.failure("ended a reply without counting its tokens")
        return reply


class Fireside(Server):
    def __init__(self, load: Load, *flags: object) -> None:
        super().__init__(load)
        command = [FIRESIDE_PROGRAM, "serve", load.model, "--port", self.port]
        command += ["--threads", load.threads, "--ctx", load.ctx, *flags]
        variables = load.variables | {"FIRESIDE_HOME": str(self.home)}
        self.process = Process(command, variables, self.home / "log")
        if "--no-disk-cache" not in flags:
            # Long prompts are written to disk about a second after the last request.
            self.quiet = 1.4


class LlamaServer(Server):
    def __init__(self, load: Load, program: Path, *flags: str) -> None:
        super().__init__(load)
        command = [program, "--model", load.model, "--host", "127.0.0.1", "--port", self.port]
        command += ["--threads", load.threads, "--ctx-size", load.ctx, *flags]
        self.process = Process(command, load.variables, self.home / "log")
        self.about = f"tuned with `{' '.join(flags)}`" if flags else ""


class Ollama(Server):
    def __init__(self, load: Load, program: Path, system: str = ASSISTANT) -> None:
        super().__init__(load)
        self.program = program
        self.system = system
        variables = {"HOME": str(self.home), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        # It would otherwise unload the model while the others take their turns.
        variables["OLLAMA_KEEP_ALIVE"] = "-1"
        self.process = Process([program, "serve"], variables, self.home / "log")

    async def ready(self) -> str:
        modelfile = self.home / "Modelfile"
        if not modelfile.exists():
            # Its OpenAI route takes no threads, context, top-k, min-p or penalty.
            settings = SAMPLING | {"num_thread": self.load.threads, "num_ctx": self.load.ctx}
            lines = [f"FROM {self.load.model}", f'SYSTEM """{self.system}"""']
            lines += [f'TEMPLATE """{_go_template(self.load.model)}"""']
            lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
            modelfile.write_text("\n".join(lines))
            await call([self.program, "create", "bench", "-f", modelfile], self.process.variables)
        async with self.http.get(f"{self.url}/api/version") as response:
            self.about = f"Ollama {(await response.json())['version']}"
        return "bench"


def _go_template(model: Path) -> str:
    """The model's own template for one turn, as Ollama's; left alone, Ollama guesses one."""
    words = vocabulary(model)
    end = words.detokenize([words.token_eos()], special=True).decode()
    render = Jinja2ChatFormatter(words.metadata["tokenizer.chat_template"], end, bos_token="")
    turn = render(
        messages=[
            {"role": "system", "content": "{{ .System }}"},
            {"role": "user", "content": "{{ .Prompt }}"},
        ]
    )
    return turn.prompt + "{{ .Response }}"
