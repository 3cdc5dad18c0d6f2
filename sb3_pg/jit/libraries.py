"""Shortens Numba's LLVM stage, which is half of the compile time.

Numba optimizes every function and generates its machine code, and then does both again in each caller.
"""

import itertools
import os
import secrets
from typing import Any

from llvmlite import binding
from numba.core.bytecode import FunctionIdentity
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """Omits the function passes. Numba builds a pass manager for each function, and the module passes repeat them."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout


class _LinkOnlyLibrary(_KernelLibrary):
    """For a function that Python cannot call. It retains the IR for its callers, and generates no machine code."""

    def _optimize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True
        self._get_module_for_linking()
        self._finalized = False
        # Numba stores the address of a function's environment in a global variable, so the engine must define that.
        names = [each.name for each in self._final_module.global_variables if each.name.startswith("_ZN08NumbaEnv")]
        header = str(self._codegen._create_empty_module(self.name))
        variables = "".join(f'\n@"{name}" = common global ptr null' for name in names)
        self._final_module = binding.parse_assembly(header + variables)


class KernelCompiler(Compiler):
    """Numba's default compiler, with the library class that suits the function."""

    def compile_extra(self, func: Any) -> Any:
        flags = self.state.flags
        library_class = _LinkOnlyLibrary if flags.no_cpython_wrapper else _KernelLibrary
        self.state.library = library_class(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


def _randomize_symbol_ids() -> None:
    """Start the counter in Numba's symbol names at a random value.

    The counter otherwise starts at 1 in every process, so a cached kernel could define a symbol of the same name as
    another function of this process, and the linker would resolve both to one definition.
    """
    FunctionIdentity._unique_ids = itertools.count(secrets.randbits(48))


_randomize_symbol_ids()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_randomize_symbol_ids)
