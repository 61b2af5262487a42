"""The engine's side of workers: their offers, the relay to each, and noticing when one is gone.

It needs no native library.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from fireside.runtime import VERSION
from fireside.runtime.core import keys
from fireside.runtime.core.errors import EngineError, InvalidRequest, NoRoom
from fireside.runtime.workers.channel import Frames, Unauthenticated, greet
from fireside.runtime.workers.loopback import LOOPBACK, is_from_this_process
from fireside.runtime.workers.protocol import OFFER, RELAY, TIMEOUT_S, Offer

Result = TypeVar("Result")

PORT = 50052
# Seconds: between questions to a worker, and for a step in which no data moves.
INTERVAL, STALL = 1.0, 300.0


# The run and the key of each worker that holds layers of this process's model.
_in_use: dict[str, tuple[str, str]] = {}


def endpoint(worker: str) -> str:
    """HOST:PORT, from what the user typed."""
    host, colon, port = worker.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port[:6]) < 65536)):
        raise InvalidRequest(
            "this is not a worker's address",
            f"give a host name or IPv4 address and a port, as in 192.168.1.20:{PORT}",
            private=repr(worker),
        )
    return f"{host.lower()}:{int(port or PORT)}"


def ask(worker: str, key: str) -> Offer | None:
    """None if no worker answers there."""
    try:
        with _connect(worker) as connection:
            frames = Frames(connection, key, "engine")
            frames.send(OFFER)
            return msgspec.json.decode(frames.receive(), type=Offer)
    except Unauthenticated:
        raise EngineError(
            f"worker {worker} does not have the same key as this machine",
            f"`fireside worker --print-key` there shows it; set {keys.WORKER_VARIABLE}, or "
            "`worker_key` in config.toml, to that key here and on any other worker",
        ) from None
    except (OSError, UnicodeError, msgspec.DecodeError):
        return None


def unreachable(workers: Iterable[str]) -> list[str]:
    def greets(worker: str) -> bool:
        with contextlib.suppress(OSError, UnicodeError), _connect(worker) as connection:
            greet(connection)
            return True
        return False

    return [worker for worker, answered in _for_each(workers, greets).items() if not answered]


def offers(workers: Collection[str], given_key: str | None) -> dict[str, Offer]:
    """What each worker offers, or an error that names those that cannot serve."""
    if not workers:
        return {}
    key = keys.for_workers(given_key)
    answers = _ask_all(workers, key)
    if any(offer and offer.busy for offer in answers.values()):
        # An engine that has just ended may not have been missed yet.
        time.sleep(INTERVAL)
        answers = _ask_all(answers, key)
    if missing := [worker for worker, offer in answers.items() if offer is None]:
        raise gone(missing)
    found = {worker: offer for worker, offer in answers.items() if offer}
    for worker, offer in found.items():
        if offer.version != VERSION:
            raise EngineError(
                f"worker {worker} runs fireside {offer.version}, and this machine {VERSION}",
                "install the same version on both",
            )
        if offer.busy:
            raise NoRoom(
                f"worker {worker} holds another model, and serves one at a time",
                "run `fireside stop` on the machine that uses it",
            )
    # A worker under two names would be counted twice, and then wait for itself.
    return dict({offer.run_id: (worker, offer) for worker, offer in found.items()}.values())


def gone(workers: list[str]) -> EngineError:
    return EngineError(
        f"worker {', '.join(workers)} does not answer",
        f"check that `fireside worker` {VERSION} runs there and that its port can be reached",
    )


def depend_on(worker: str, offer: Offer, key: str) -> None:
    _in_use[worker] = offer.run_id, key


def start_relay(worker: str, key: str) -> str:
    """A loopback address that takes ggml's plain connections to a worker, and nobody else's."""
    listener = socket.create_server((LOOPBACK, 0))

    def carry(local: socket.socket) -> None:
        with local, contextlib.suppress(OSError), _connect(worker) as remote:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            frames = Frames(remote, key, "engine")
            frames.send(RELAY)
            # Nothing of the model is sent until the worker has proved the key too.
            frames.receive()
            frames.relay(local)

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as local:
                if is_from_this_process(local):
                    threading.Thread(target=carry, args=[local.dup()], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return f"{LOOPBACK}:{listener.getsockname()[1]}"


def watch(
    workers: Iterable[str],
    busy_since: Callable[[], float | None],
    fail: Callable[[EngineError], object],
) -> None:
    """Call `fail` once a worker that holds layers is lost, since ggml would wait for ever."""

    def keep_watch(worker: str) -> None:
        try:
            while True:
                _check(worker, busy_since)
                time.sleep(INTERVAL)
        except EngineError as error:
            fail(error)

    for worker in set(map(endpoint, workers)):
        threading.Thread(target=keep_watch, args=[worker], daemon=True).start()


def _check(worker: str, busy_since: Callable[[], float | None]) -> None:
    if worker not in _in_use:
        return
    run, key = _in_use[worker]
    offer = ask(worker, key)
    if offer is None:
        raise gone([worker])
    if offer.run_id != run:
        raise EngineError(f"worker {worker} was restarted and lost its layers", "try again")
    began = busy_since()
    if began is not None and min(time.monotonic() - began, offer.idle_s) > STALL:
        # Workers wait their turn: the one that last had data is at work, or is the one stuck.
        others = _ask_all(_in_use.keys() - {worker}, key).values()
        if all(other and other.idle_s >= offer.idle_s for other in others):
            raise EngineError(
                f"worker {worker} has not finished a step in {STALL:.0f} seconds",
                "restart it, then try again",
            )


def _connect(worker: str) -> socket.socket:
    host, _, port = endpoint(worker).partition(":")
    # A worker listens on IPv4 alone.
    return socket.create_connection((socket.gethostbyname(host), int(port)), TIMEOUT_S)


def _ask_all(workers: Iterable[str], key: str) -> dict[str, Offer | None]:
    return _for_each(workers, lambda worker: ask(worker, key))


def _for_each(workers: Iterable[str], work: Callable[[str], Result]) -> dict[str, Result]:
    endpoints = list(dict.fromkeys(map(endpoint, workers)))
    with ThreadPoolExecutor(len(endpoints) or 1) as threads:
        return dict(zip(endpoints, threads.map(work, endpoints), strict=True))
