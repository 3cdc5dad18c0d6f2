"""The cache directories, and the self-validating files in them.

Each entry is one file that starts with a checksum of its key and payload. Numba's own cache writes an index and a data
file in two steps, and an interrupted write can pair the index of one CPU with the machine code of another.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numba
from numba.misc.appdirs import AppDirs

from sb3_pg.files import open_atomic_file

#: The directory that the build fills with kernels. Git ignores it.
PACKAGE_DIRECTORY = Path(__file__).parents[2] / "kernel_cache"
#: The subdirectory for entries that contain user code, and the number of files above which the oldest are deleted.
USER_SUBDIRECTORY, MAX_USER_ENTRIES = "user", 3000
_DIGEST_SIZE = 32
_exclusive_directory: Path | None = None


def isolate_cache(directory: Path) -> None:
    """Make this process use only the entries in ``directory`` that were compiled for its own target."""
    global _exclusive_directory
    _exclusive_directory = directory


def is_cache_isolated() -> bool:
    return _exclusive_directory is not None


def list_directories() -> list[Path]:
    """List the directories in which entries are searched, in order. New entries go to the first writable one."""
    if _exclusive_directory is not None:
        return [_exclusive_directory]
    if configured_directory := numba.config.CACHE_DIR:  # type: ignore[attr-defined]
        return [Path(configured_directory, "sb3_pg"), PACKAGE_DIRECTORY]
    return [PACKAGE_DIRECTORY, Path(AppDirs("numba", appauthor=False).user_cache_dir, "sb3_pg")]


def find_writable_directory() -> Path | None:
    """Return the directory for new entries, which is created if necessary, or None if none is writable."""
    for directory in list_directories():
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return None


def compute_digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()


def read_entry(name: str, key: bytes) -> bytes | None:
    """Return the payload that was stored under ``key``, or None if each file ``name`` is missing, stale or corrupt."""
    for directory in list_directories():
        with suppress(OSError):
            contents = (directory / name).read_bytes()
            checksum, payload = contents[:_DIGEST_SIZE], contents[_DIGEST_SIZE:]
            if checksum == compute_digest(key, payload):
                return payload
    return None


def write_entry(name: str, key: bytes, payload: bytes) -> None:
    """Replace the file ``name`` atomically. A full or read-only disk leaves the entry uncached."""
    if directory := find_writable_directory():
        with suppress(OSError):
            with open_atomic_file(directory / name) as file:
                file.write(compute_digest(key, payload) + payload)
            if name.startswith(f"{USER_SUBDIRECTORY}/"):
                _delete_oldest_entries(directory / USER_SUBDIRECTORY)


def _delete_oldest_entries(directory: Path) -> None:
    """Delete the older half of the entries in ``directory`` if there are more than ``MAX_USER_ENTRIES``."""
    paths = list(directory.glob("*.kernel"))
    if len(paths) > MAX_USER_ENTRIES:
        for path in sorted(paths, key=os.path.getmtime)[: len(paths) // 2]:
            path.unlink(missing_ok=True)
