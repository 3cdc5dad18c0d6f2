"""Translates Numba's errors into short messages that give the line of user code."""

import linecache
import re
from typing import Any

from numba.core.errors import NumbaError, UnsupportedBytecodeError

#: The exceptions that Numba raises for code that it cannot compile.
COMPILER_ERRORS = (NumbaError, UnsupportedBytecodeError)
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")
_LOCATION_PATTERN = re.compile(r'File "([^"]+)", line (\d+)|at (\S+) \((\d+)\)')
#: Prefixes of the lines that only report the failure of a nested compilation step.
_PREAMBLE_PREFIXES = ("Failed in", "- Resolution failure")
#: Patterns of Numba's type names and messages, and their replacements.
_MESSAGE_SUBSTITUTIONS = (
    (r"\s*\(?Raised from .*", ""),
    (r"[\w.<>]*?(\w+)(?:\.HyperparameterValues)?\[float\d\d\]", r"\1"),
    (r"[Aa]rray\((\w+), (\d)d?, '?C'?[^)]*\)", r"a \2-d array of \1"),
    (r"_[0-9a-f]{12}\b", ""),  # The digest in the class name of an environment's proxy record.
    (r"Literal\[(\w+)\]\(.*?\)", r"\1"),
    (r"Cannot unify (.*) and (.*) for '\$.*", r"an expression must have one type, but it combines \1 with \2"),
    (r"Cannot resolve setattr: \((\w+)\)\.(\w+) = .*", r"it sets \2, which is not a field of \1"),
    (r"Cannot bind .* due to \"TypeError: (.*)\"", r"a call has invalid arguments: \1"),
    (r"(?<!\.)\.$", ""),
    (r"Module\(<module '([\w.]+)'.*", r"module \1"),
)


class CompilationError(TypeError):
    """Raised when a user's rule or environment uses a construct that compiled code does not support."""


def format_location(file: str, line_number: int) -> str:
    """Format a source location as a traceback does. The result starts with a newline."""
    return f'\n  File "{file}", line {line_number}\n    {linecache.getline(file, line_number).strip()}'


def create_compilation_error(class_name: str, reason: str, location: str, hint: str = "") -> CompilationError:
    """Create the error for a user's class that cannot be compiled.

    :param location: The result of ``format_location``, or an empty string.
    :param hint: Text that precedes the advice to disable compilation.
    """
    advice = f"To run it as plain Python, set compiles = False on {class_name}."
    return CompilationError(f"{class_name} cannot be compiled: {reason}{location}\n{hint}{advice}")


def translate_numba_error(error: Exception, class_name: str, user_functions: list[Any]) -> CompilationError:
    """Reduce Numba's message to its first reason, and its first location in a file of ``user_functions``."""
    message = _ANSI_COLOR_PATTERN.sub("", str(error))
    lines = [line for line in map(str.strip, message.splitlines()) if line and not line.startswith(_PREAMBLE_PREFIXES)]
    reason = lines[0] if lines else type(error).__name__
    if reason.endswith("found for signature:") and len(lines) > 1:
        reason = f"Numba has no implementation of {lines[1].removeprefix('>>> ')}"
    for pattern, replacement in _MESSAGE_SUBSTITUTIONS:
        reason = re.sub(pattern, replacement, reason)
    location, user_files = "", {function.__code__.co_filename for function in user_functions}
    for match in _LOCATION_PATTERN.finditer(message):
        path, line_number = match[1] or match[3], int(match[2] or match[4])
        if file := next((file for file in user_files if file.endswith(path.lstrip("./"))), None):
            location = format_location(file, line_number)
            break
    hint = "Compiled code supports numbers, NumPy arrays and most of NumPy and math. "
    return create_compilation_error(class_name, reason, location, hint)
