"""Unpickling that raises ``ValueError`` on another Python version's bytecode, which would abort the interpreter."""

import opcode
import pickle
import sys
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

import torch as th
from stable_baselines3.common.save_util import open_path

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
#: The index of ``co_code`` in the arguments of ``CodeType``, and their count, since Python 3.11.
_BYTECODE_INDEX, _CODE_ARGUMENT_COUNT = 6, 18
#: The number of inline cache entries that follow each valid opcode.
_CACHE_COUNTS = {
    opcode_number: vars(opcode)["_inline_cache_entries"].get(name, 0)
    for name, opcode_number in opcode.opmap.items()
    if name != "CACHE" and not name.startswith("INSTRUMENTED_")
}


class BytecodeVersionError(ValueError):
    """A pickle contains a function that another Python version compiled."""

    def __init__(self, path: Any, version: str = "another Python version"):
        super().__init__(
            f"{path} holds code that {version} compiled, which Python {PYTHON_VERSION} cannot run. Load it under that "
            "version, replace its lambdas and script-level definitions with importable ones, and save it again."
        )


def is_native_bytecode(bytecode: bytes) -> bool:
    """Return whether ``bytecode`` has this interpreter's opcodes and inline cache layout, including a ``RESUME``."""
    offset, has_resume = 0, False
    while offset < len(bytecode):
        if (opcode_number := bytecode[offset]) not in _CACHE_COUNTS:
            return False
        has_resume |= opcode_number == opcode.opmap["RESUME"]
        end = offset + 2 + 2 * _CACHE_COUNTS[opcode_number]
        if any(bytecode[offset + 2 : end]):
            return False
        offset = end
    return has_resume and offset == len(bytecode)


def _create_unpickler_class(path: Any, code_objects: list[CodeType]) -> type[pickle.Unpickler]:
    """Create an unpickler class that validates each code object, then appends it to ``code_objects``."""

    def create_code(*args: Any) -> CodeType:
        if len(args) != _CODE_ARGUMENT_COUNT or not is_native_bytecode(args[_BYTECODE_INDEX]):
            raise BytecodeVersionError(path)
        code_objects.append(CodeType(*args))
        return code_objects[-1]

    def get_builtin_type(get_original: Any, name: str) -> Any:
        return create_code if name == "CodeType" else get_original(name)

    class CheckedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            value = super().find_class(module, name)
            # cloudpickle rebuilds a code object as _builtin_type("CodeType")(*args).
            return partial(get_builtin_type, value) if name == "_builtin_type" else value

    return CheckedUnpickler


def load_pickle(path: Any) -> Any:
    """Unpickle ``path``, a path or an open binary file, like SB3's ``load_from_pkl`` but with bytecode validation."""
    file = open_path(path, "r", suffix="pkl")
    try:
        return _create_unpickler_class(path, [])(file).load()
    finally:
        if file is not path:
            file.close()


def load_torch_file(path: Any) -> dict[str, Any]:
    """Load a dict to the CPU with ``torch.load``, and validate any bytecode in it.

    The key ``"python_version"``, if present, also distinguishes versions whose cache layouts are equal.
    """
    code_objects: list[CodeType] = []
    unpickler_class = _create_unpickler_class(path, code_objects)
    module = SimpleNamespace(__name__="pickle", Unpickler=unpickler_class, load=pickle.load)
    contents = th.load(path, map_location="cpu", pickle_module=module, weights_only=False)
    if code_objects and (version := contents.get("python_version", PYTHON_VERSION)) != PYTHON_VERSION:
        raise BytecodeVersionError(path, f"Python {version}")
    return contents
