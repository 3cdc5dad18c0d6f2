"""Atomic file writes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def open_atomic_file(path: Any, suffix: str = "") -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces ``path`` when the body completes.

    :param path: A path, or an open binary file, which is yielded unchanged.
    :param suffix: The suffix to append if ``path`` has none, as in SB3.
    """
    if not isinstance(path, (str, os.PathLike)):
        yield path
        return
    target_path = Path(path)
    target_path = (target_path if target_path.suffix else target_path.with_name(target_path.name + suffix)).resolve()
    if target_path.exists() and not target_path.is_file():  # A device or a pipe is opened directly. A directory raises.
        with target_path.open("wb") as file:
            yield file
        return
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            with suppress(OSError):  # The target does not exist, or the file system has no permission bits.
                shutil.copymode(target_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
