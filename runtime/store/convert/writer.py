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
from fireside.runtime.store.convert import estimate
from fireside.runtime.store.convert.source import WIDTHS, Stored
from fireside.runtime.store.header import Header
from fireside.runtime.store.reporter import Reporter

# The quants that are written here, with no engine.
QUANTS = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
ALIGNMENT = 32
SLICE = 1 << 22


class Tensor(Struct, frozen=True):
    # The weights in the repository, or values worked out from its settings.
    data: Stored | list[float]
    # For queries and keys: the rows in a head, which ggml's rotary embedding wants interleaved.
    head_rows: int = 0
    # Write it as float32. The engine needs that for a table that it adds, such as positions.
    exact: bool = False
    # For two projections stored as one: which half of each expert's rows this is, 0 or 1.
    half: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.data, Stored):
            return (len(self.data),)
        if self.half is None:
            return self.data.shape
        experts, rows, columns = self.data.shape
        return experts, rows // 2, columns

    @property
    def is_quantizable(self) -> bool:
        return len(self.shape) in (2, 3) and self.shape[-1] % 32 == 0 and not self.exact

    def length(self, kind: Type) -> int:
        block, length = gguf.GGML_QUANT_SIZES[kind]
        return math.prod(self.shape) // block * length


class Output(Struct):
    name: str
    architecture: str
    # Whole numbers are written as uint32 and fractions as float32, as the engine reads them.
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def lossless_quant(self) -> str:
        """The type that holds its matrices just as the repository has them."""
        matrices = [tensor.data for tensor in self.tensors.values() if tensor.is_quantizable]
        dtypes = {data.dtype for data in matrices if isinstance(data, Stored)}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def types(self, quant: str) -> dict[str, Type]:
        """Each tensor's type: exact for one of `QUANTS`, and an estimate for the engine's."""
        output_layer = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"

        def type_of(name: str, tensor: Tensor) -> Type:
            if not tensor.is_quantizable:
                return Type.F32
            if quant in QUANTS:
                return Type[quant]
            return estimate.likely_type(name, tensor.shape[-1], quant, name == output_layer)

        return {name: type_of(name, tensor) for name, tensor in self.tensors.items()}

    def lengths(self, quant: str) -> dict[str, int]:
        return {name: self.tensors[name].length(kind) for name, kind in self.types(quant).items()}


def sizes(output: Output) -> dict[str, int]:
    """The file's length in each quant: exact for `QUANTS`, and an estimate for the engine's."""
    writer = _writer(output, "F32")
    pack = writer._pack_val
    keys = writer.kv_data[0].items()
    header = 24 + sum(8 + len(k.encode()) + len(pack(v.value, v.type, True)) for k, v in keys)
    header += sum(24 + len(name) + 8 * len(t.shape) for name, t in output.tensors.items())
    return {
        quant: sum(map(_padded, [header, *output.lengths(quant).values()]))
        for quant in [*estimate.MIXES, *QUANTS]
    }


def header(output: Output, quant: str) -> Header:
    """What `read_header` will find in the file."""
    values = output.metadata | {"general.architecture": output.architecture}
    arrays = {key: value for key, value in values.items() if isinstance(value, list)}
    return Header(
        metadata={key: value for key, value in values.items() if key not in arrays},
        arrays=arrays,
        tensors=output.lengths(quant),
        parameters=sum(math.prod(tensor.shape) for tensor in output.tensors.values()),
        files=[Path(output.name)],
        types={name: int(kind) for name, kind in output.types(quant).items()},
    )


def write(
    output: Output, quant: str, weights: dict[str, Path], target: Path, reporter: Reporter
) -> None:
    label, total_bytes = f"converting to {output.name}", sum(output.lengths(quant).values())
    done_bytes = 0
    reporter.progress(label, done_bytes, total_bytes)
    writer = _writer(output, quant)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with target.open("ab") as out:
        for name, kind in output.types(quant).items():
            _pad(out)
            _write_tensor(output.tensors[name], kind, weights, out)
            done_bytes += output.tensors[name].length(kind)
            reporter.progress(label, done_bytes, total_bytes)
        _pad(out)


def _writer(output: Output, quant: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, output.architecture)
    writer.add_file_type(QUANTS[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in output.metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, value_type or gguf.GGUFValueType.get_type(value))
    for name, kind in output.types(quant).items():
        tensor = output.tensors[name]
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.length(kind), kind)
    return writer


def _write_tensor(tensor: Tensor, kind: Type, weights: dict[str, Path], out: BinaryIO) -> None:
    stored = tensor.data
    if not isinstance(stored, Stored):
        out.write(np.array(stored, "<f4").tobytes())
        return
    columns, group = stored.shape[-1], tensor.head_rows or 1
    step = max(1, SLICE // (columns * group)) * columns * group * WIDTHS[stored.dtype]
    is_copied = kind.name == stored.dtype
    with weights[stored.file].open("rb") as file:
        for start, length in _slices(stored, tensor.half, step):
            file.seek(start)
            data = file.read(length)
            if len(data) < length:
                raise FiresideError(
                    f"the repository's {stored.file} is cut short", "tell its owner"
                )
            rows: NDArray[Any] = np.frombuffer(data, f"<u{WIDTHS[stored.dtype]}")
            if tensor.head_rows:
                rows = rows.reshape(-1, 2, tensor.head_rows // 2, columns).swapaxes(1, 2)
            rows = rows.reshape(-1, columns)
            if not is_copied:
                rows = gguf.quants.quantize(_floats(rows, stored.dtype), kind)
            out.write(rows.tobytes())


def _slices(stored: Stored, half: int | None, max_bytes: int) -> list[tuple[int, int]]:
    """The offset and length of each piece to read."""
    end = stored.start + stored.length
    if half is None:
        return [(at, min(max_bytes, end - at)) for at in range(stored.start, end, max_bytes)]
    length = stored.length // stored.shape[0] // 2
    return [(at, length) for at in range(stored.start + half * length, end, 2 * length)]


def _floats(bits: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    # NumPy has no bfloat16, which is the upper half of a float32.
    if dtype == "BF16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(f"<f{WIDTHS[dtype]}").astype(np.float32)


def _padded(length: int) -> int:
    return length + -length % ALIGNMENT


def _pad(out: BinaryIO) -> None:
    out.write(bytes(_padded(out.tell()) - out.tell()))
