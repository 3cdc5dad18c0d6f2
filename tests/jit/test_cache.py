"""Tests of the kernel cache: its key, and its recovery from corrupt files."""

import importlib.util
import os
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

import sb3_pg
from sb3_pg import ActorCritic
from sb3_pg.jit import blas
from sb3_pg.jit.caching.sources import compute_code_digest, list_kernel_sources

KERNEL_SOURCE = """
from sb3_pg.jit import function

@function
def double(x):
    return 2 * x
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Return a function that imports and calls a one-kernel module, and reports whether the cache was hit."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "one_kernel.py").write_text(KERNEL_SOURCE)

    def import_and_call():
        spec = importlib.util.spec_from_file_location("one_kernel", tmp_path / "one_kernel.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        assert module.double(21) == 42
        return bool(module.double.stats.cache_hits)

    return import_and_call


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.99])
def test_truncated_cache_file_is_recompiled(fraction, load_kernel, tmp_path):
    assert not load_kernel()
    (file,) = (tmp_path / "cache").rglob("*.kernel")
    os.truncate(file, int(fraction * file.stat().st_size))
    assert not load_kernel()
    assert load_kernel()


def test_each_cpu_has_its_own_cache_entry(load_kernel, tmp_path, monkeypatch):
    assert not load_kernel()
    (native_file,) = (tmp_path / "cache").rglob("*.kernel")
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("x86_64-linux", "another-cpu", "+avx512f"))
        assert not load_kernel()
        assert load_kernel()
    assert load_kernel()
    (other_file,) = set((tmp_path / "cache").rglob("*.kernel")) - {native_file}
    native_file.write_bytes(other_file.read_bytes())
    assert not load_kernel()


def test_interrupted_cache_write_leaves_no_entry(load_kernel, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", Mock(side_effect=OSError("No space left on device")))
        assert not load_kernel()
    assert not list((tmp_path / "cache").rglob("*.kernel"))
    assert not load_kernel()
    assert load_kernel()


def test_cache_key_ignores_comments_and_docstrings_but_not_code():
    digest = compute_code_digest(b"def f(x):\n    return 2 * x\n")
    assert compute_code_digest(b'"""Module."""\ndef f(x):\n    """Double."""\n    return 2*x  # x\n') == digest
    assert compute_code_digest(b"def f(x):\n    return 3 * x\n") != digest


def test_cache_key_covers_every_file_that_defines_a_kernel():
    pattern = re.compile(r"^\s*@(kernel|function|subroutine|intrinsic)$", re.MULTILINE)
    files = {file for file in Path(sb3_pg.__file__).parent.rglob("*.py") if pattern.search(file.read_text("utf-8"))}
    assert len(files) > 30 and files <= set(list_kernel_sources())


@pytest.mark.parametrize("integer_size", [4, 8])
def test_matrix_product_passes_integers_of_the_blas_width(integer_size, monkeypatch):
    monkeypatch.setattr(blas, "BLAS_INTEGER_SIZE", integer_size)
    multiply = numba.njit(lambda a, b, total: blas.add_product(a, False, b, False, total))
    multiply.compile((numba.float32[:, ::1],) * 3)
    (declaration,) = re.findall(r"call void @sb3_pg_sgemm\((.*)\)", multiply.inspect_llvm(multiply.signatures[0]))[:1]
    row_count = re.findall(r"%[\w.]+", declaration)[2]
    assert f"{row_count} = alloca i{8 * integer_size}" in multiply.inspect_llvm(multiply.signatures[0])


def test_function_without_module_compiles():
    """``sympy.lambdify`` creates functions whose ``__module__`` is None."""
    ActorCritic("LinearPolicy", "CartPole-v1").learn(5)
    exec("def square(x): return x * x", namespace := {})
    namespace["square"].__module__ = None
    np.testing.assert_array_equal(numba.njit(namespace["square"])(np.arange(3)), [0, 1, 4])


def test_portable_entry_is_loaded_only_if_the_cpu_has_its_instructions(load_kernel, monkeypatch):
    def select_target(*target):
        monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("x86_64-linux", *target))

    required_features = "cx16 sahf popcnt sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave".split()
    select_target("x86-64-v3", "")
    assert not load_kernel()
    select_target("new-cpu", ",".join(f"+{name}" for name in [*required_features, "avx512f"]))
    assert load_kernel()
    for missing_name in required_features:
        select_target("old-cpu", ",".join("-+"[name != missing_name] + name for name in required_features))
        assert not load_kernel()


def test_another_numba_version_has_its_own_cache_entry(load_kernel, monkeypatch):
    assert not load_kernel()
    monkeypatch.setattr(numba, "__version__", "0.0.1")
    assert not load_kernel()
