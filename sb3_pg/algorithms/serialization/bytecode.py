"""Detects bytecode of another Python version, which would crash the interpreter.

cloudpickle saves a lambda, or a function or class of ``__main__``, as bytecode.
"""

import base64
import io
import json
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: The name by which cloudpickle rebuilds a function that it could not save as an import.
_BYTECODE_MARKER = b"_make_function"


def check_bytecode_version(path: Any, sb3_zip: io.BytesIO | Path, is_loaded: Callable[[str], bool]) -> None:
    """Raise ``ValueError`` if a ``data`` entry for which ``is_loaded`` is true has another Python's bytecode."""
    with zipfile.ZipFile(sb3_zip) as archive:
        system_info = archive.read("system_info.txt") if "system_info.txt" in archive.namelist() else b""
        version_match = re.search(r"Python: (\d+\.\d+)", system_info.decode())
        current_version = f"{sys.version_info.major}.{sys.version_info.minor}"
        if version_match is None or version_match[1] == current_version:
            return
        data = json.loads(archive.read("data"))
    if names := [name for name, entry in data.items() if is_loaded(name) and _contains_bytecode(entry)]:
        placeholders = ", ".join(f"{name!r}: ..." for name in names)
        raise ValueError(
            f"{path} holds code that Python {version_match[1]} compiled, which Python {current_version} cannot run. "
            f"Pass replacements with load(path, custom_objects={{{placeholders}}})."
        )


def _contains_bytecode(entry: Any) -> bool:
    return isinstance(entry, dict) and _BYTECODE_MARKER in base64.b64decode(entry.get(":serialized:", ""))
