"""What Windows says of the processor."""

import ctypes
import os
import struct
import sys

assert sys.platform == "win32"

# The arguments of IsProcessorFeaturePresent, by Linux's names for the features.
FEATURES = {"sse4_2": 38, "avx": 39, "avx2": 40, "avx512f": 41}
# Of SYSTEM_CPU_SET_INFORMATION: its size, the processor group, the core and its efficiency class.
CPU_SET = struct.Struct("<I8xHxB2xB")


def features() -> list[str]:
    is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
    return [name for name, number in FEATURES.items() if is_present(number)]


def num_performance_cores() -> int:
    query, size = ctypes.windll.kernel32.GetSystemCpuSetInformation, ctypes.c_ulong()
    query(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    query(records, size, ctypes.byref(size), None, 0)
    # AMD's compact cores have a lower class too, but they keep up with the others.
    is_intel = "GenuineIntel" in os.environ.get("PROCESSOR_IDENTIFIER", "")
    return count_cores(records.raw, only_fastest=is_intel)


def count_cores(records: bytes, only_fastest: bool) -> int:
    """Count the physical cores in a list of CPU sets, which has a record for each thread."""
    classes, offset = {}, 0
    while offset < len(records):
        record_bytes, group, core, classes[group, core] = CPU_SET.unpack_from(records, offset)
        offset += record_bytes
    return list(classes.values()).count(max(classes.values())) if only_fastest else len(classes)
