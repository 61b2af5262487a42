"""The calls that differ by operating system: files, child processes, signals and terminals.

`posix` and `windows` offer the same names, which mypy checks by running once for each platform.
"""

import sys

if sys.platform == "win32":
    from fireside.runtime.core.system.windows.console import *  # noqa: F403
    from fireside.runtime.core.system.windows.files import *  # noqa: F403
    from fireside.runtime.core.system.windows.processes import *  # noqa: F403
else:
    from fireside.runtime.core.system.posix import *  # noqa: F403

IS_LINUX = sys.platform == "linux"
IS_MACOS = sys.platform == "darwin"
IS_WINDOWS = sys.platform == "win32"
