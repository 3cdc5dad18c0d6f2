"""The part of the cache key that covers sb3_pg's own code."""

import ast
import sys
from pathlib import Path

from sb3_pg.jit.caching.storage import compute_digest, read_entry, write_entry
from sb3_pg.jit.compiler_lock import compute_once

#: The subpackages of the compiled core. Kernels may include code from any of their files.
KERNEL_PACKAGES = (
    *("collection", "rules", "settings", "estimators", "optimizers"),
    *("distributions", "approximators", "features", "envs", "jit"),
)


def compute_code_digest(source: bytes) -> bytes:
    """Hash the syntax tree of a module, so that comments, docstrings and formatting do not affect the result."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return compute_digest(ast.dump(tree).encode())


def list_kernel_sources() -> list[Path]:
    """List every source file whose code or constants may be compiled into a kernel."""
    root = Path(__file__).parents[2]
    package_files = [file for name in KERNEL_PACKAGES for file in (root / name).rglob("*.py")]
    return sorted([root / "checks.py", root / "limits.py", *package_files])


@compute_once
def get_source_digest() -> bytes:
    """Hash the code of all kernel sources. Numba itself would check only the file that defines a kernel.

    Parsing takes a third of a second, so the result is stored beside the kernels, keyed on the bytes of the files.
    """
    sources = [file.read_bytes() for file in list_kernel_sources()]
    name, text_digest = f"sources.{sys.implementation.cache_tag}.digest", compute_digest(*sources)
    digest = read_entry(name, text_digest)
    if digest is None:
        digest = compute_digest(*map(compute_code_digest, sources))
        write_entry(name, text_digest, digest)
    return digest
