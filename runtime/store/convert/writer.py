"""Writes a converted GGUF file, holding a slice of one tensor at a time."""

import math
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from msgspec import Struct
from numpy.typing import NDArray

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.convert.source import WIDTHS, Stored
from fireside.runtime.store.header import Header
from fireside.runtime.store.reporter import Reporter

QUANT = "Q8_0"
ALIGNMENT = 32
SLICE = 1 << 22


class Tensor(Struct, frozen=True):
    # The weights in the repository, or values worked out from its settings.
    data: Stored | list[float]
    # For queries and keys: the rows in a head, which ggml's rotary embedding wants interleaved.
    head_rows: int = 0
    # Write it as float32. The engine needs that for a table that it adds, such as positions.
    exact: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape if isinstance(self.data, Stored) else (len(self.data),)

    @property
    def type(self) -> Type:
        whole_blocks = len(self.shape) == 2 and self.shape[1] % 32 == 0
        return Type.Q8_0 if whole_blocks and not self.exact else Type.F32

    @property
    def length(self) -> int:
        block, length = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * length


class Output(Struct):
    name: str
    architecture: str
    # Whole numbers are written as uint32 and fractions as float32, as the engine reads them.
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def size(output: Output) -> int:
    """The file's exact length."""
    writer = _writer(output)
    pack = writer._pack_val
    keys = writer.kv_data[0].items()
    header = 24 + sum(8 + len(k.encode()) + len(pack(v.value, v.type, True)) for k, v in keys)
    header += sum(24 + len(name) + 8 * len(t.shape) for name, t in output.tensors.items())
    return sum(_padded(length) for length in [header, *(t.length for t in output.tensors.values())])


def header(output: Output) -> Header:
    """What `read_header` will find in the file."""
    values = output.metadata | {"general.architecture": output.architecture}
    arrays = {key: value for key, value in values.items() if isinstance(value, list)}
    tensors = output.tensors.items()
    return Header(
        metadata={key: value for key, value in values.items() if key not in arrays},
        arrays=arrays,
        tensors={name: tensor.length for name, tensor in tensors},
        parameters=sum(math.prod(tensor.shape) for _, tensor in tensors),
        files=[Path(output.name)],
        types={name: int(tensor.type) for name, tensor in tensors},
    )


def write(output: Output, weights: dict[str, Path], target: Path, reporter: Reporter) -> None:
    reporter.start(f"converting to {output.name}", sum(t.length for t in output.tensors.values()))
    writer = _writer(output)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with target.open("ab") as out:
        for tensor in output.tensors.values():
            _pad(out)
            _write_tensor(tensor, weights, out)
            reporter.advance(tensor.length)
        _pad(out)


def _writer(output: Output) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, output.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in output.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, tensor in output.tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.length, tensor.type)
    return writer


def _write_tensor(tensor: Tensor, weights: dict[str, Path], out: BinaryIO) -> None:
    stored = tensor.data
    if not isinstance(stored, Stored):
        out.write(np.array(stored, "<f4").tobytes())
        return
    columns, group = stored.shape[-1], tensor.head_rows or 1
    step = max(1, SLICE // (columns * group)) * columns * group * WIDTHS[stored.dtype]
    with weights[stored.file].open("rb") as file:
        file.seek(stored.start)
        for at in range(0, stored.length, step):
            data = file.read(wanted := min(step, stored.length - at))
            if len(data) < wanted:
                raise FiresideError(
                    f"the repository's {stored.file} is cut short", "tell its owner"
                )
            rows = _floats(data, stored.dtype)
            if tensor.head_rows:
                rows = rows.reshape(-1, 2, tensor.head_rows // 2, columns).swapaxes(1, 2)
            out.write(gguf.quants.quantize(rows.reshape(-1, columns), tensor.type).tobytes())


def _floats(data: bytes, dtype: str) -> NDArray[np.float32]:
    # NumPy has no bfloat16, which is the upper half of a float32.
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, f"<f{WIDTHS[dtype]}").astype(np.float32)


def _padded(length: int) -> int:
    return length + -length % ALIGNMENT


def _pad(out: BinaryIO) -> None:
    out.write(bytes(_padded(out.tell()) - out.tell()))
