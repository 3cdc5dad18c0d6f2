"""
Stamps of a run's inputs other than code: files, directory listings and environment variables.

An input is named ``"KIND NAME"``, such as ``"file prices.csv"``. Its stamp is a digest of its contents.
"""

import hashlib
import os
import stat

#: Input name -> stamp
Stamps = dict[str, str]

FILE, PATH, DIRECTORY, VARIABLE = "file", "path", "directory", "variable"
#: The kind of an input that has no stamp, such as a subprocess. A run that has one is never reused.
UNVERIFIABLE = "unverifiable"
#: A stamp that equals no current stamp
UNKNOWN = "unknown"
#: The subdirectory that identifies a comparison's output directory, and contains its lock and staging files
METADATA_DIRECTORY = ".compare"
_MISSING = "missing"


def compute_stamp(input_name: str) -> str:
    """Compute the current stamp of an input. For the kind ``PATH``, the stamp is only the file type."""
    kind, _, name = input_name.partition(" ")
    if kind == VARIABLE:
        return _digest_strings([os.environ[name]]) if name in os.environ else _MISSING
    if kind not in (FILE, PATH, DIRECTORY):
        return UNKNOWN
    try:
        mode = os.stat(name).st_mode
        if kind == DIRECTORY:
            return _digest_strings(sorted(entry for entry in os.listdir(name) if not _is_generated(name, entry)))
        if kind == PATH or stat.S_ISDIR(mode):
            return stat.filemode(mode)[0]
        if not stat.S_ISREG(mode):  # Reading a pipe would consume its data.
            return UNKNOWN
        with open(name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except FileNotFoundError, NotADirectoryError:
        return _MISSING
    except (OSError, ValueError) as error:
        return type(error).__name__


def _digest_strings(strings: list[str]) -> str:
    return hashlib.sha256(ascii(strings).encode()).hexdigest()[:16]


def _is_generated(directory: str, entry: str) -> bool:
    """Return whether ``entry`` is Python's bytecode cache or the output directory of a comparison."""
    return entry == "__pycache__" or os.path.isdir(os.path.join(directory, entry, METADATA_DIRECTORY))
