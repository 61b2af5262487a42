"""The device that a worker serves, used as ggml's RPC server uses it."""

import contextlib
from ctypes import c_int

import numpy as np
import pytest

from fireside.runtime.llama.graph import MAX_NODES, call, new_ggml_context
from tests.runtime.kernels.test_products import Matrix, assert_product

F32, I32 = 0, 26
# Where each tensor lies in the one buffer.
WEIGHTS, INPUT, ROWS, RESULT, BUFFER_BYTES = (index * 2**16 for index in range(5))


class RpcServer(contextlib.ExitStack):
    """Has no scheduler, and describes each tensor anew, by its address, whenever it is used."""

    def __init__(self, device):
        super().__init__()
        self.context = new_ggml_context()
        self.callback(call, "free", self.context)
        self.backend = call("backend_dev_init", device, 0)
        self.callback(call, "backend_free", self.backend)
        call("backend_cpu_set_n_threads", self.backend, 2)
        self.buffer = call("backend_alloc_buffer", self.backend, BUFFER_BYTES)
        self.callback(call, "backend_buffer_free", self.buffer)

    def place(self, at, name, *arguments):
        tensor = call(name, self.context, *arguments)
        address = call("backend_buffer_get_base", self.buffer) + at
        call("backend_tensor_alloc", self.buffer, tensor, address)
        return tensor

    def rows(self, matrix, first=0, count=None):
        at, count = WEIGHTS + first * matrix.data.strides[0], count or len(matrix.data)
        return self.place(at, "new_tensor_2d", int(matrix.type), matrix.width, count)

    def write(self, tensor, array, at=0):
        call("backend_tensor_set", tensor, array.ctypes.data, at, array.nbytes)
        return tensor

    def read(self, tensor, shape, dtype=np.float32):
        array = np.empty(shape, dtype)
        call("backend_tensor_get", tensor, array.ctypes.data, 0, array.nbytes)
        return array

    def product(self, weights, x):
        tokens = self.write(self.place(INPUT, "new_tensor_2d", F32, *x.shape[::-1]), x)
        return self.place(RESULT, "mul_mat", weights, tokens)

    def compute(self, *results):
        graph = call("new_graph_custom", self.context, MAX_NODES, False)
        for result in results:
            call("build_forward_expand", graph, result)
        assert call("backend_graph_compute", self.backend, graph, result=c_int) == 0

    def times(self, matrix, x, first=0, count=None):
        product = self.product(self.rows(matrix, first, count), x)
        self.compute(product)
        return self.read(product, (len(x), count or len(matrix.data)))


@pytest.fixture
def server(plugin, buffer_type):
    with RpcServer(plugin.worker_device()) as server:
        yield server


@pytest.fixture
def matrix():
    # Of the type of an 8-bit KV cache, which a worker cannot tell from a weight.
    return Matrix(np.random.default_rng(0), "Q8_0", [41], 2)


@pytest.fixture
def x(matrix):
    return matrix.exact_input(np.random.default_rng(1), 3)


def assert_close(actual, expected):
    """To within ggml's kernels, which round the scales of activations to 16 bits."""
    np.testing.assert_allclose(actual, expected, atol=0.002 * np.abs(expected).max())


def test_a_weight_stays_packed_from_one_message_to_the_next(server, matrix, x):
    server.write(server.rows(matrix), matrix.data)
    # Its neighbour in the buffer has other uses.
    server.read(server.rows(matrix, first=41, count=1), matrix.data[0].shape, np.uint8)
    for _ in range(2):
        # Only our kernels are this exact.
        assert_product(server.times(matrix, x), matrix.values, x)


def test_a_weight_may_arrive_in_pieces_even_over_a_packed_one(server, matrix, x):
    server.write(server.rows(matrix), np.zeros_like(matrix.data))
    for at in (0, 1000, 2000):
        server.write(server.rows(matrix), matrix.data.ravel()[at : at + 1000], at)
    assert_close(server.times(matrix, x), x @ matrix.values.T)


def test_some_rows_can_be_read_by_their_address_alone(server, matrix):
    server.write(server.rows(matrix), matrix.data)
    rows = server.read(server.rows(matrix, 5, 20), matrix.data[5:25].shape, np.uint8)
    assert np.array_equal(rows, matrix.data[5:25])


@pytest.mark.parametrize(("first", "count"), [(0, 20), (5, 36)])
def test_some_rows_can_be_multiplied_by_their_address_alone(server, matrix, x, first, count):
    server.write(server.rows(matrix), matrix.data)
    expected = x @ matrix.values[first : first + count].T
    assert_close(server.times(matrix, x, first, count), expected)


def test_a_graph_may_look_up_rows_of_a_weight_after_its_product(server, matrix, x):
    server.write(server.rows(matrix), matrix.data)
    ids = server.write(server.place(ROWS, "new_tensor_1d", I32, 2), np.array([40, 3], np.int32))
    product = server.product(server.rows(matrix), x)
    rows = server.place(ROWS + 64, "get_rows", server.rows(matrix), ids)
    server.compute(product, rows)
    assert_close(server.read(product, (3, 41)), x @ matrix.values.T)
    assert_close(server.read(rows, (2, matrix.width)), matrix.values[[40, 3]])


def test_a_graph_may_write_over_what_was_packed(server, matrix, x):
    server.write(server.rows(matrix), matrix.data)
    tokens = server.write(server.place(INPUT, "new_tensor_2d", F32, *x.shape[::-1]), x)
    negated = server.place(WEIGHTS, "neg", tokens)
    server.compute(negated)
    assert np.array_equal(server.read(negated, x.shape), -x)
