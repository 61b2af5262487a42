"""The engine's side: fetch workers' offers, relay to each, and notice when one is lost."""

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
from fireside.runtime.core.errors import EngineError, InvalidRequest, OutOfMemory
from fireside.runtime.workers.channel import Channel, Unauthenticated, greet
from fireside.runtime.workers.loopback import LOOPBACK, is_from_this_process
from fireside.runtime.workers.protocol import OFFER, RELAY, TIMEOUT_S, Offer

Result = TypeVar("Result")

DEFAULT_PORT = 50052
# Between checks of a worker's health.
POLL_INTERVAL_S = 1.0
# A step in which no data moves for this long is taken to be stuck.
STALL_TIMEOUT_S = 300.0


# The run id and the key of each worker that holds layers of this process's model.
_in_use: dict[str, tuple[str, str]] = {}


def parse_address(worker: str) -> str:
    """Normalize what the user typed to HOST:PORT."""
    host, colon, port = worker.strip().partition(":")
    if not host or (colon and not (port.isdecimal() and 0 < int(port[:6]) < 65536)):
        raise InvalidRequest(
            "this is not a worker's address",
            f"give a host name or IPv4 address and a port, as in 192.168.1.20:{DEFAULT_PORT}",
            private=repr(worker),
        )
    return f"{host.lower()}:{int(port or DEFAULT_PORT)}"


def fetch_offer(worker: str, key: str) -> Offer | None:
    """Fetch a worker's offer, or None if no worker answers there."""
    try:
        with _connect(worker) as connection:
            channel = Channel(connection, key, "engine")
            channel.send(OFFER)
            return msgspec.json.decode(channel.receive(), type=Offer)
    except Unauthenticated:
        raise EngineError(
            f"worker {worker} does not have the same key as this machine",
            f"`fireside worker --print-key` there shows it; set {keys.WORKER_VARIABLE}, or "
            "`worker_key` in config.toml, to that key here and on any other worker",
        ) from None
    except (OSError, UnicodeError, msgspec.DecodeError):
        return None


def find_unreachable(workers: Iterable[str]) -> list[str]:
    """List the workers that do not return a greeting, which takes no key."""

    def greets(worker: str) -> bool:
        with contextlib.suppress(OSError, UnicodeError), _connect(worker) as connection:
            greet(connection)
            return True
        return False

    return [worker for worker, answered in _in_parallel(workers, greets).items() if not answered]


def fetch_offers(workers: Collection[str], configured_key: str | None) -> dict[str, Offer]:
    """Fetch each worker's offer, or raise an error that names those that cannot serve."""
    if not workers:
        return {}
    key = keys.for_workers(configured_key)
    replies = _fetch_all(workers, key)
    if any(offer and offer.busy for offer in replies.values()):
        # A worker may not yet have noticed that its last engine has ended.
        time.sleep(POLL_INTERVAL_S)
        replies = _fetch_all(replies, key)
    if missing := [worker for worker, offer in replies.items() if offer is None]:
        raise unreachable_error(missing)
    by_worker = {worker: offer for worker, offer in replies.items() if offer}
    for worker, offer in by_worker.items():
        if offer.version != VERSION:
            raise EngineError(
                f"worker {worker} runs fireside {offer.version}, and this machine {VERSION}",
                "install the same version on both",
            )
        if offer.busy:
            raise OutOfMemory(
                f"worker {worker} holds another model, and serves one at a time",
                "run `fireside stop` on the machine that uses it",
            )
    # A worker under two names would be counted twice, and then wait for itself.
    by_run_id = {offer.run_id: worker for worker, offer in by_worker.items()}
    return {worker: by_worker[worker] for worker in by_run_id.values()}


def unreachable_error(workers: list[str]) -> EngineError:
    return EngineError(
        f"worker {', '.join(workers)} does not answer",
        f"check that `fireside worker` {VERSION} runs there and that its port can be reached",
    )


def mark_in_use(worker: str, offer: Offer, key: str) -> None:
    """Note that a worker holds layers, so that `watch` checks it."""
    _in_use[worker] = offer.run_id, key


def start_relay(worker: str, key: str) -> str:
    """Relay this process's plain ggml connections to a worker. Returns the loopback address."""
    listener = socket.create_server((LOOPBACK, 0))

    def relay(local: socket.socket) -> None:
        with local, contextlib.suppress(OSError), _connect(worker) as remote:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel = Channel(remote, key, "engine")
            channel.send(RELAY)
            # Nothing of the model is sent until the worker has proved the key too.
            channel.receive()
            channel.relay(local)

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as local:
                if is_from_this_process(local):
                    threading.Thread(target=relay, args=[local.dup()], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return f"{LOOPBACK}:{listener.getsockname()[1]}"


def watch(
    workers: Iterable[str],
    busy_since: Callable[[], float | None],
    fail: Callable[[EngineError], object],
) -> None:
    """Call `fail` once a worker that holds layers is lost, since ggml would wait for ever."""

    def poll(worker: str) -> None:
        try:
            while True:
                _check_health(worker, busy_since)
                time.sleep(POLL_INTERVAL_S)
        except EngineError as error:
            fail(error)

    for worker in set(map(parse_address, workers)):
        threading.Thread(target=poll, args=[worker], daemon=True).start()


def _check_health(worker: str, busy_since: Callable[[], float | None]) -> None:
    if worker not in _in_use:
        return
    run_id, key = _in_use[worker]
    offer = fetch_offer(worker, key)
    if offer is None:
        raise unreachable_error([worker])
    if offer.run_id != run_id:
        raise EngineError(f"worker {worker} was restarted and lost its layers", "try again")
    step_began = busy_since()
    step_s = 0 if step_began is None else time.perf_counter() - step_began
    if min(step_s, offer.idle_s) > STALL_TIMEOUT_S:
        # Workers compute in turn, so the stuck one is the one that last had data.
        others = _fetch_all(_in_use.keys() - {worker}, key).values()
        if all(other and other.idle_s >= offer.idle_s for other in others):
            raise EngineError(
                f"worker {worker} has not finished a step in {STALL_TIMEOUT_S:.0f} seconds",
                "restart it, then try again",
            )


def _connect(worker: str) -> socket.socket:
    host, _, port = parse_address(worker).partition(":")
    # A worker listens on IPv4 alone.
    return socket.create_connection((socket.gethostbyname(host), int(port)), TIMEOUT_S)


def _fetch_all(workers: Iterable[str], key: str) -> dict[str, Offer | None]:
    return _in_parallel(workers, lambda worker: fetch_offer(worker, key))


def _in_parallel(workers: Iterable[str], work: Callable[[str], Result]) -> dict[str, Result]:
    addresses = list(dict.fromkeys(map(parse_address, workers)))
    with ThreadPoolExecutor(len(addresses) or 1) as threads:
        return dict(zip(addresses, threads.map(work, addresses), strict=True))
