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
from fireside.runtime.store.convert.source import DTYPE_BYTES, Tensor
from fireside.runtime.store.header import Header
from fireside.runtime.store.reporter import Quantize, Reporter

# The quants that are written here, without llama.cpp.
DIRECT_QUANTS = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
ALIGNMENT = 32
SLICE_ELEMENTS = 1 << 22


class GgufSpec(Struct):
    """The contents of a GGUF file that is yet to be written."""

    name: str
    architecture: str
    # Integers are written as uint32 and floats as float32, as llama.cpp reads them.
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def lossless_quant(self) -> str:
        """The type that holds the checkpoint's matrices without rounding."""
        dtypes = {tensor.dtype for tensor in self.tensors.values() if tensor.is_quantizable}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def types(self, quant: str) -> dict[str, Type]:
        """Return each tensor's type: exact for `DIRECT_QUANTS`, and else an estimate."""
        output_layer = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"

        def type_of(name: str, tensor: Tensor) -> Type:
            if not tensor.is_quantizable:
                return Type.F32
            if quant in DIRECT_QUANTS:
                return Type[quant]
            return estimate.estimate_type(name, tensor.shape[-1], quant, name == output_layer)

        return {name: type_of(name, tensor) for name, tensor in self.tensors.items()}

    def tensor_bytes(self, quant: str) -> dict[str, int]:
        return {
            name: self.tensors[name].num_bytes(ggml_type)
            for name, ggml_type in self.types(quant).items()
        }


class FileConversion(Struct, frozen=True):
    """Writes one file: directly, or as an unquantized copy that llama.cpp quantizes."""

    output: GgufSpec
    quant: str

    @property
    def scratch_bytes(self) -> int:
        """The size of the unquantized copy, which is deleted once the file is complete."""
        if self.quant in DIRECT_QUANTS:
            return 0
        return sum(self.output.tensor_bytes(self.output.lossless_quant).values())

    def run(
        self, weights: dict[str, Path], target: Path, reporter: Reporter, quantize: Quantize
    ) -> None:
        unquantized = target.with_name(f"unquantized-{target.name}")
        try:
            if self.quant in DIRECT_QUANTS:
                _write(self.output, self.quant, weights, target, reporter)
            else:
                _write(self.output, self.output.lossless_quant, weights, unquantized, reporter)
                quantize(unquantized, target, self.quant, reporter)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        finally:
            unquantized.unlink(missing_ok=True)


def file_sizes(output: GgufSpec) -> dict[str, int]:
    """Return the file's bytes in each quant: exact for `DIRECT_QUANTS`, and else an estimate."""
    writer = _gguf_writer(output, "F32")
    pack = writer._pack_val
    keys = writer.kv_data[0].items()
    # GGUF has 24 fixed bytes, then each key with its length, then each tensor's description.
    header = 24 + sum(8 + len(k.encode()) + len(pack(v.value, v.type, True)) for k, v in keys)
    header += sum(24 + len(name) + 8 * len(t.shape) for name, t in output.tensors.items())
    return {
        quant: sum(map(_aligned_size, [header, *output.tensor_bytes(quant).values()]))
        for quant in [*estimate.QUANT_MIXES, *DIRECT_QUANTS]
    }


def planned_header(output: GgufSpec, quant: str) -> Header:
    """Build the header that `read_header` will find in the file."""
    values = output.metadata | {"general.architecture": output.architecture}
    arrays = {key: value for key, value in values.items() if isinstance(value, list)}
    return Header(
        metadata={key: value for key, value in values.items() if key not in arrays},
        arrays=arrays,
        tensor_bytes=output.tensor_bytes(quant),
        num_parameters=sum(math.prod(tensor.shape) for tensor in output.tensors.values()),
        files=[Path(output.name)],
        tensor_types={name: int(ggml_type) for name, ggml_type in output.types(quant).items()},
    )


def _write(
    output: GgufSpec, quant: str, weights: dict[str, Path], target: Path, reporter: Reporter
) -> None:
    label, total_bytes = f"converting to {output.name}", sum(output.tensor_bytes(quant).values())
    done_bytes = 0
    reporter.progress(label, done_bytes, total_bytes)
    writer = _gguf_writer(output, quant)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with target.open("ab") as out:
        for name, ggml_type in output.types(quant).items():
            _pad(out)
            _write_tensor(output.tensors[name], ggml_type, weights, out)
            done_bytes += output.tensors[name].num_bytes(ggml_type)
            reporter.progress(label, done_bytes, total_bytes)
        _pad(out)


def _gguf_writer(output: GgufSpec, quant: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, output.architecture)
    writer.add_file_type(DIRECT_QUANTS[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in output.metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, value_type or gguf.GGUFValueType.get_type(value))
    for name, ggml_type in output.types(quant).items():
        tensor = output.tensors[name]
        writer.add_tensor_info(
            name, tensor.shape, np.dtype("f4"), tensor.num_bytes(ggml_type), ggml_type
        )
    return writer


def _write_tensor(tensor: Tensor, ggml_type: Type, weights: dict[str, Path], out: BinaryIO) -> None:
    if tensor.values:
        out.write(np.array(tensor.values, "<f4").tobytes())
        return
    columns, group = tensor.shape[-1], tensor.rope_head_dim or 1
    # A slice holds whole heads, since rows are permuted within a head.
    slice_rows = max(1, SLICE_ELEMENTS // (columns * group)) * group
    slice_bytes = slice_rows * columns * DTYPE_BYTES[tensor.dtype]
    is_copied = ggml_type.name == tensor.dtype
    with weights[tensor.file].open("rb") as file:
        for start, num_bytes in _slices(tensor, slice_bytes):
            file.seek(start)
            data = file.read(num_bytes)
            if len(data) < num_bytes:
                raise FiresideError(
                    f"the repository's {tensor.file} is cut short", "tell its owner"
                )
            rows: NDArray[Any] = np.frombuffer(data, f"<u{DTYPE_BYTES[tensor.dtype]}")
            if tensor.rope_head_dim:
                rows = rows.reshape(-1, 2, tensor.rope_head_dim // 2, columns).swapaxes(1, 2)
            rows = rows.reshape(-1, columns)
            if not is_copied:
                rows = gguf.quants.quantize(_to_float32(rows, tensor.dtype), ggml_type)
            out.write(rows.tobytes())


def _slices(tensor: Tensor, max_bytes: int) -> list[tuple[int, int]]:
    """List the offset and size in bytes of each piece to read."""
    start, num_bytes = tensor.start, tensor.num_bytes(Type[tensor.dtype])
    if tensor.half is None:
        return [(start + n, min(max_bytes, num_bytes - n)) for n in range(0, num_bytes, max_bytes)]
    num_experts = tensor.shape[0]
    half_bytes = num_bytes // num_experts
    return [(start + (2 * n + tensor.half) * half_bytes, half_bytes) for n in range(num_experts)]


def _to_float32(bits: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    # NumPy has no bfloat16, which is the upper half of a float32.
    if dtype == "BF16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(f"<f{DTYPE_BYTES[dtype]}").astype(np.float32)


def _aligned_size(num_bytes: int) -> int:
    return num_bytes + -num_bytes % ALIGNMENT


def _pad(out: BinaryIO) -> None:
    out.write(bytes(_aligned_size(out.tell()) - out.tell()))
