"""Frames pass only between two ends that share the key, once each and unchanged."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fireside.runtime.workers.channel import HEADER, Channel, Unauthenticated


@pytest.fixture
def connect():
    opened = []

    def connect(engine_key="key", worker_key="key"):
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
            opened.extend([socket.create_connection(listener.getsockname()), listener.accept()[0]])
            worker = threads.submit(Channel, opened[-1], worker_key, "worker")
            return Channel(opened[-2], engine_key, "engine"), worker.result()

    yield connect
    for each in opened:
        each.close()


def capture_frame(engine, worker):
    """A frame of the engine's, taken off the wire."""
    engine.send(b"data")
    return worker.connection.recv(HEADER.size + 4, socket.MSG_WAITALL)


def test_each_end_checks_the_others_key(connect):
    for sender, receiver in [connect(), connect()[::-1]]:
        sender.send(b"data")
        assert receiver.receive() == b"data"
    for sender, receiver in [connect("other"), connect("other")[::-1]]:
        sender.send(b"data")
        with pytest.raises(Unauthenticated):
            receiver.receive()


def test_a_replayed_frame_is_refused(connect):
    engine, worker = connect()
    engine.connection.sendall(capture_frame(engine, worker) * 2)
    assert worker.receive() == b"data"
    with pytest.raises(Unauthenticated):
        worker.receive()


@pytest.mark.parametrize("fault", ["changed", "reflected", "from another connection", "too long"])
def test_a_forged_frame_is_refused(connect, fault):
    engine, worker = connect()
    frame = capture_frame(engine, worker)
    sender, receiver, data = {
        "changed": (engine, worker, frame[:-1] + b"!"),
        "reflected": (worker, engine, frame),
        "from another connection": (*connect(), frame),
        "too long": (engine, worker, b"\xff" + frame[1:]),
    }[fault]
    sender.connection.sendall(data)
    with pytest.raises(Unauthenticated):
        receiver.receive()
