"""Windows' side of the system calls. `posix` says what each does, and these say what differs.

pywin32's modules are imported where they are used, since each loads a DLL.
"""
