"""Writes one converted file: directly, or as an unquantized copy that llama.cpp quantizes."""

from pathlib import Path

from msgspec import Struct

from fireside.runtime.store.convert import writer
from fireside.runtime.store.convert.writer import GgufSpec
from fireside.runtime.store.reporter import Quantize, Reporter


class FileConversion(Struct, frozen=True):
    output: GgufSpec
    quant: str

    @property
    def scratch_bytes(self) -> int:
        """The size of the unquantized copy, which is deleted once the file is complete."""
        if self.quant in writer.DIRECT_QUANTS:
            return 0
        return sum(self.output.tensor_bytes(self.output.lossless_quant).values())

    def run(
        self, weights: dict[str, Path], target: Path, reporter: Reporter, quantize: Quantize
    ) -> None:
        unquantized = target.with_name(f"unquantized-{target.name}")
        try:
            if self.quant in writer.DIRECT_QUANTS:
                writer.write(self.output, self.quant, weights, target, reporter)
            else:
                lossless = self.output.lossless_quant
                writer.write(self.output, lossless, weights, unquantized, reporter)
                quantize(unquantized, target, self.quant, reporter)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        finally:
            unquantized.unlink(missing_ok=True)
