"""Asking workers what they offer, and noticing when one is gone. It needs no native library."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from fireside.runtime import VERSION
from fireside.runtime.core.errors import EngineError, InvalidRequest, NoRoom
from fireside.runtime.placement.sizes import Device

PORT = 50052
# ggml's own connections open with the byte 14.
QUESTION = b"?"
# Seconds: between questions to a worker, for its answer, and for a step in which no data moves.
INTERVAL, PATIENCE, STALL = 1.0, 10.0, 300.0


class Offer(msgspec.Struct, frozen=True):
    """A worker's answer to `QUESTION`, which it gives even while it computes."""

    version: str
    # Differs each time that the worker starts, and a restart loses the layers.
    run: str
    devices: list[Device]
    busy: bool
    # Seconds since data last passed between the worker and its engine.
    quiet: float


# The run of each worker that holds layers of this process's model.
_runs: dict[str, str] = {}


def endpoint(worker: str) -> str:
    """HOST:PORT, from what the user typed."""
    host, colon, port = worker.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port[:6]) < 65536)):
        raise InvalidRequest(
            f"{worker!r} is not a worker's address",
            f"give a host name or IPv4 address and a port, as in 192.168.1.20:{PORT}",
        )
    return f"{host.lower()}:{int(port or PORT)}"


def ask(worker: str) -> Offer | None:
    host, _, port = endpoint(worker).partition(":")
    try:
        with socket.socket() as connection:
            connection.settimeout(PATIENCE)
            connection.connect((host, int(port)))
            connection.sendall(QUESTION)
            with connection.makefile("rb") as answer:
                return msgspec.json.decode(answer.readline(2**16), type=Offer)
    except (OSError, UnicodeError, msgspec.DecodeError):
        return None


def unreachable(workers: Iterable[str]) -> list[str]:
    return [worker for worker, offer in _ask_all(workers).items() if offer is None]


def offers(workers: Iterable[str]) -> dict[str, Offer]:
    """What each worker offers, or an error that names those that cannot serve."""
    answers = _ask_all(workers)
    if any(offer and offer.busy for offer in answers.values()):
        # An engine that has just ended may not have been missed yet.
        time.sleep(INTERVAL)
        answers = _ask_all(answers)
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
    return dict({offer.run: (worker, offer) for worker, offer in found.items()}.values())


def gone(workers: list[str]) -> EngineError:
    return EngineError(
        f"worker {', '.join(workers)} does not answer",
        "check that `fireside worker` runs there and that its port can be reached, then try again",
    )


def depend_on(worker: str, offer: Offer) -> None:
    _runs[worker] = offer.run


def watch(
    workers: Iterable[str],
    busy_since: Callable[[], float | None],
    fail: Callable[[EngineError], object],
) -> None:
    """Call `fail` once a worker that holds layers is lost, since ggml would wait for ever."""

    def keep_watch(worker: str) -> None:
        while not (error := _fault(worker, busy_since)):
            time.sleep(INTERVAL)
        fail(error)

    for worker in set(map(endpoint, workers)):
        threading.Thread(target=keep_watch, args=[worker], daemon=True).start()


def _fault(worker: str, busy_since: Callable[[], float | None]) -> EngineError | None:
    if worker not in _runs:
        return None
    offer = ask(worker)
    if offer is None:
        return gone([worker])
    if offer.run != _runs[worker]:
        return EngineError(f"worker {worker} was restarted and lost its layers", "try again")
    began = busy_since()
    if began is not None and min(time.monotonic() - began, offer.quiet) > STALL:
        # Workers wait their turn: the one that last had data is at work, or is the one stuck.
        others = _ask_all(_runs.keys() - {worker}).values()
        if all(other and other.quiet >= offer.quiet for other in others):
            return EngineError(
                f"worker {worker} has not finished a step in {STALL:.0f} seconds",
                "restart it, then try again",
            )
    return None


def _ask_all(workers: Iterable[str]) -> dict[str, Offer | None]:
    endpoints = list(dict.fromkeys(map(endpoint, workers)))
    with ThreadPoolExecutor(len(endpoints) or 1) as threads:
        return dict(zip(endpoints, threads.map(ask, endpoints), strict=True))
