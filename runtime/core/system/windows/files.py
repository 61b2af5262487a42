"""Files on Windows, where an open file cannot be deleted, and permissions are inherited."""

import errno
import msvcrt
import os
import stat
import sys
import time
from pathlib import Path
from typing import IO, Any

assert sys.platform == "win32"

# Each file has its own permissions. With 0o700, a folder that an administrator's terminal made
# would be closed to the same user's other terminals.
PRIVATE_FOLDER_MODE = 0o777
PRIVACY_HINT = "remove their access under Properties, Security"
DENIED_HINT = "close any program that has it open, or use another place"
# A file that is open cannot be replaced, and readers and virus scanners hold one briefly.
REPLACE_TIMEOUT_S, REPLACE_INTERVAL_S = 2.0, 0.01
# Locks are mandatory, so the locked byte lies where no file has data.
LOCK_OFFSET = 2**62
ERROR_LOCK_VIOLATION = 33
# The system and the administrators can read any file, whatever its permissions.
PRIVILEGED_SIDS = ("S-1-5-18", "S-1-5-32-544")


def open_file(path: str | Path, flags: int, mode: int = 0o666) -> int:
    import ntsecuritycon as rights
    import pywintypes
    import win32file as api

    access = rights.FILE_GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        access |= rights.FILE_GENERIC_WRITE
    if flags & os.O_APPEND:
        # Without this right every write goes to the end, also those of a child that inherits it.
        access &= ~rights.FILE_WRITE_DATA
    disposition = {
        0: api.OPEN_EXISTING,
        os.O_CREAT: api.OPEN_ALWAYS,
        os.O_CREAT | os.O_EXCL: api.CREATE_NEW,
        os.O_CREAT | os.O_TRUNC: api.CREATE_ALWAYS,
    }[flags & (os.O_CREAT | os.O_EXCL | os.O_TRUNC)]
    sharing = api.FILE_SHARE_READ | api.FILE_SHARE_WRITE | api.FILE_SHARE_DELETE
    security = None if mode & 0o077 else _owner_only()
    try:
        handle = api.CreateFileW(str(path), access, sharing, security, disposition, 0, None)
    except pywintypes.error as error:
        raise OSError(None, error.strerror, str(path), error.winerror) from None
    return msvcrt.open_osfhandle(handle.Detach(), flags & os.O_APPEND | os.O_NOINHERIT)


def replace(source: Path, target: Path) -> None:
    deadline = time.perf_counter() + REPLACE_TIMEOUT_S
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.perf_counter() > deadline:
                raise PermissionError(error.errno, error.strerror, str(target)) from None
        time.sleep(REPLACE_INTERVAL_S)


def try_lock(file: IO[bytes]) -> bool:
    import pywintypes
    import win32con
    import win32file

    position = pywintypes.OVERLAPPED()
    position.OffsetHigh = LOCK_OFFSET >> 32
    flags = win32con.LOCKFILE_EXCLUSIVE_LOCK | win32con.LOCKFILE_FAIL_IMMEDIATELY
    try:
        win32file.LockFileEx(msvcrt.get_osfhandle(file.fileno()), flags, 1, 0, position)
    except pywintypes.error as error:
        # Any other error is a drive without locks, such as WSL's.
        return bool(error.winerror != ERROR_LOCK_VIOLATION)
    return True


def is_private(path: Path) -> bool:
    import win32security as api

    descriptor = api.GetFileSecurity(str(path), api.DACL_SECURITY_INFORMATION)
    # A file with no list, as on FAT, is open to everyone.
    if (acl := descriptor.GetSecurityDescriptorDacl()) is None:
        return False
    entries: list[Any] = [acl.GetAce(index) for index in range(acl.GetAceCount())]
    allowed = [entry[-1] for entry in entries if entry[0][0] != api.ACCESS_DENIED_ACE_TYPE]
    return {api.ConvertSidToStringSid(sid) for sid in allowed} <= {user_id(), *PRIVILEGED_SIDS}


def file_mode(path: Path) -> int:
    return 0o600 if is_private(path) else 0o666


def default_home() -> Path | None:
    # What the Store's Python writes in AppData is hidden from other programs, and deleted with it.
    return Path.home() / ".fireside" if "WindowsApps" in Path(sys.base_prefix).parts else None


def runtime_dir() -> Path:
    import platformdirs

    # The user's profile is private, whereas %TEMP% may be shared, or differ between logins.
    folder = platformdirs.user_data_path("fireside", appauthor=False) / "Run"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_hidden(entry: os.DirEntry[str]) -> bool:
    attributes = entry.stat(follow_symlinks=False).st_file_attributes
    return entry.name.startswith(".") or bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)


def is_link(entry: os.DirEntry[str]) -> bool:
    """A junction counts too."""
    tag = entry.stat(follow_symlinks=False).st_reparse_tag
    return entry.is_symlink() or tag == stat.IO_REPARSE_TAG_MOUNT_POINT


def is_closed_pipe(error: OSError) -> bool:
    # The C runtime has no errno for "the pipe is being closed", and reports an invalid argument.
    is_invalid_write = error.errno == errno.EINVAL and not (error.filename or error.winerror)
    return isinstance(error, BrokenPipeError) or is_invalid_write


def raise_open_files_limit(num_files: int) -> None:
    """Sockets are not limited here."""


def _owner_only() -> Any:
    """Security attributes that give this user full access, and inherit none from the folder."""
    import win32security as api

    attributes = api.SECURITY_ATTRIBUTES()
    attributes.bInheritHandle = False
    attributes.SECURITY_DESCRIPTOR = api.ConvertStringSecurityDescriptorToSecurityDescriptor(
        f"D:P(A;;FA;;;{user_id()})(A;;FA;;;SY)", api.SDDL_REVISION_1
    )
    return attributes


def user_id() -> str:
    import win32api
    import win32security as api

    token = api.OpenProcessToken(win32api.GetCurrentProcess(), api.TOKEN_QUERY)
    return str(api.ConvertSidToStringSid(api.GetTokenInformation(token, api.TokenUser)[0]))
