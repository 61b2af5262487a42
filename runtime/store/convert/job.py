"""Makes one file of a conversion in one quant, with the engine's help where that is needed."""

from pathlib import Path

from msgspec import Struct

from fireside.runtime.store.convert import writer
from fireside.runtime.store.convert.writer import Output
from fireside.runtime.store.reporter import Quantize, Reporter


class FileConversion(Struct, frozen=True):
    output: Output
    quant: str

    @property
    def scratch_bytes(self) -> int:
        """The size of the unquantized copy, which lasts until the file is whole."""
        if self.quant in writer.QUANTS:
            return 0
        return sum(self.output.lengths(self.output.lossless_quant).values())

    def run(
        self, weights: dict[str, Path], target: Path, reporter: Reporter, quantize: Quantize
    ) -> None:
        unquantized = target.with_name(f"unquantized-{target.name}")
        try:
            if self.quant in writer.QUANTS:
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
