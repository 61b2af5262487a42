"""Builds our CPU kernels where `c++` cannot, with a copy of Zig that is deleted afterwards.

Run as a program, this is the build in the background. It reports only through the files that
`runtime/kernels/build.py` reads.
"""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from fireside.runtime.core import system
from fireside.runtime.core.child import python_command
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install.context import BuildContext
from fireside.runtime.kernels import build
from fireside.runtime.kernels.build import KernelBuild
from fireside.runtime.store.reporter import Reporter

PACKAGE, VERSION, DOWNLOAD_MB = "ziglang", "0.17.1", 100
# With a target named, Zig uses its own C headers, which a machine with no compiler lacks.
TARGET = ["-target", "x86_64-linux-gnu.2.17"]
COMPILE_FLAGS = ["-c", "-g0", "-fPIC", "-fvisibility=hidden", "-fomit-frame-pointer"]
# The kernels catch nothing, and to throw would take classes that only libc++ has.
COMPILE_FLAGS += ["-fno-exceptions"]
# Linking as C++ would first build all of libc++, for two minutes. The kernels need only its
# std::thread, which is in these files. The engine's own C++ library has the rest of the runtime.
LIBCXX_SOURCES = [
    "thread",
    "future",
    "mutex",
    "condition_variable",
    "system_error",
    "verbose_abort",
]
LIBCXX_FLAGS = ["-std=c++23", "-O1", "-D_LIBCPP_BUILDING_LIBRARY"]
# The linker drops the unused functions of those files, which refer to yet others.
LIBCXX_FLAGS += ["-ffunction-sections", "-fdata-sections"]
LINK_FLAGS = ["-shared", "-O2", "-s", "-pthread", "-Wl,--gc-sections"]
NOTICE = (
    f"fetching Zig ({DOWNLOAD_MB} MB, not kept) to build the faster CPU kernels, "
    "since no C++ compiler here can"
)


class ZigContext(BuildContext):
    """Has a lock of its own, so that no command's set-up of the engine waits for Zig."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self.root = build.zig_folder()
        self.scratch = self.root / "scratch"
        self.log = self.scratch / "log"


class SilentReporter:
    def notify(self, text: str, warning: bool = False) -> None:
        pass

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        pass


def build_in_background(reporter: Reporter) -> None:
    """Start a build that outlives this command, unless none is needed or one has failed."""
    if build.is_zig_running():
        return
    context, is_due = ZigContext(reporter), bool(build.due_build())
    if is_due:
        context.root.mkdir(parents=True, exist_ok=True)
        reporter.notify(f"in the background, {NOTICE}; models switch to them when idle")
    # With nothing to build, the child only deletes what a killed build has left.
    if is_due or context.scratch.exists():
        command, environment = python_command(__name__)
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **system.DETACHED,
        )


def build_now(reporter: Reporter) -> bool:
    """Build even after a failure, or wait for a running build. False if none is needed."""
    if not build.missing_build():
        return False
    context = ZigContext(reporter)
    with context.lock():
        if missing := build.missing_build():
            context.notify(NOTICE)
            _build_or_log(context, missing)
    return True


def _build_or_log(context: BuildContext, kernels: KernelBuild) -> None:
    context.log.touch()
    try:
        kernels.install(_compile(context, _fetch(context), kernels.instructions))
        kernels.zig_log.unlink(missing_ok=True)
    except (EngineError, OSError, subprocess.CalledProcessError) as error:
        # Renamed first, since that works on a full disk too.
        with context.log.replace(kernels.zig_log).open("a", encoding="utf-8") as log:
            print(error.message if isinstance(error, EngineError) else error, file=log)


def _fetch(context: BuildContext) -> Path:
    """Return the folder of the `zig` program."""
    context.progress("Fetching Zig")
    options = ["--no-cache-dir", "--no-compile", "--no-deps", "--no-user", "--only-binary=:all:"]
    target = context.scratch / "packages"
    requirement = f"{PACKAGE}=={VERSION}"
    context.pip("install", *options, "--target", target, requirement, on_line=lambda _: None)
    return target / PACKAGE


def _compile(context: BuildContext, zig: Path, instructions: str) -> Path:
    """Return the library, which is in the scratch folder."""
    context.progress("Building the CPU kernels")
    folders = ["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR", "TMPDIR"]
    environment = os.environ | dict.fromkeys(folders, str(context.scratch))

    def run(driver: str, output_name: str, *arguments: str | Path) -> Path:
        output = context.scratch / output_name
        with context.log.open("ab") as log:
            command = [zig / "zig", driver, *TARGET, *arguments, "-o", output]
            subprocess.run(command, stdout=log, stderr=log, env=environment, check=True)
        return output

    flags = [*COMPILE_FLAGS, *build.compile_flags(instructions)]
    objects = [run("c++", "plugin.o", *flags, build.SOURCES / "plugin.cpp")]
    libcxx = zig / "lib/libcxx/src"
    flags = [*COMPILE_FLAGS, *LIBCXX_FLAGS, f"-I{libcxx}"]
    objects += [run("c++", f"{name}.o", *flags, libcxx / f"{name}.cpp") for name in LIBCXX_SOURCES]
    return run("cc", "kernels.so", *LINK_FLAGS, *objects)


def _lower_priority() -> None:
    system.lower_priority()
    # Linux may share the cores out by session first, so this process's session is lowered too.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text("19", encoding="ascii")


def main() -> None:
    # By default SIGTERM, as at a logout, would skip the deletion of the scratch folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    context = ZigContext(SilentReporter())
    with context.lock():
        # Asked under the lock, since several commands may each have started this program.
        if due := build.due_build():
            _lower_priority()
            _build_or_log(context, due)


if __name__ == "__main__":
    main()
