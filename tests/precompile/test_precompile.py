"""Ahead-of-time compilation, and compilation at run time when no precompiled kernel matches."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

TESTS_DIRECTORY = Path(__file__).parents[1]
#: Calls one kernel that has callees, with a cache in ``sys.argv[1]`` only, and prints the kernels that it compiled.
MISS_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from numba.core.event import install_recorder
from sb3_pg.jit.caching import storage
from sb3_pg.optimizers.learner import Learner
from sb3_pg.optimizers.step_rules import StepRule

storage.isolate_cache(Path(sys.argv[1]))
weights = np.zeros(2, np.float32)
learner = Learner("actor", weights, StepRule(weights, None), False)
with install_recorder("numba:compile") as events:
    learner.ascend_along(0.5, np.array([2, 4]))
assert weights.tolist() == [1, 2]
functions = [event.data["dispatcher"].py_func for _, event in events.buffer if event.is_start]
print(*(function.__name__ for function in functions if function.__name__ in sys.argv[2:]))
"""
CALLED_KERNELS = ["assign_vector", "step", "apply_step", "apply", "clear"]


def run_python(*arguments):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, *arguments], env=env, cwd=TESTS_DIRECTORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_manifest_covers_every_stock_path():
    request_count, *missing_kernels = run_python("-m", "helpers.stock_paths").stdout.strip().splitlines()
    assert int(request_count) > 200 and missing_kernels == []


def test_build_imports_neither_torch_nor_sb3():
    script = "import sys, sb3_pg.precompile.build as b; b.list_tasks(); print(*sys.modules)"
    assert {"torch", "stable_baselines3", "filelock"}.isdisjoint(run_python("-c", script).stdout.split())


def test_concurrent_processes_compile_each_missing_kernel_once(tmp_path):
    def run_script(_=None):
        return run_python("-c", MISS_SCRIPT, str(tmp_path), *CALLED_KERNELS, "decay", "dot")

    with ThreadPoolExecutor() as pool:
        processes = list(pool.map(run_script, range(2)))
    compiled_names = [name for process in processes for name in process.stdout.split()]
    assert compiled_names and len(set(compiled_names)) == len(compiled_names)
    assert any("sb3_pg: compiling kernels" in process.stderr for process in processes)
    entry_names = {path.name.partition("-")[0] for path in tmp_path.glob("*.kernel")}
    assert entry_names >= set(CALLED_KERNELS) and entry_names.isdisjoint(["decay", "dot"])
    later_process = run_script()
    assert (later_process.stdout.strip(), later_process.stderr) == ("", "")


def test_wheel_is_tagged_only_if_it_contains_kernels(tmp_path, capfd):
    """The hook runs in a project whose build module fails, and then in one whose module writes a kernel."""
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        (tmp_path / name).write_bytes((TESTS_DIRECTORY.parent / name).read_bytes())
    for directory in ("hyperparams", "sb3_pg/precompile", "sb3_pg/kernel_cache"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "sb3_pg/__init__.py").touch()
    (tmp_path / "sb3_pg/kernel_cache/local.kernel").touch()

    def build_wheel(module_source):
        (tmp_path / "sb3_pg/precompile/build.py").write_text(module_source)
        (path,) = WheelBuilder(str(tmp_path)).build(directory=str(tmp_path / "dist"), versions=["standard"])
        with zipfile.ZipFile(path) as wheel:
            return Path(path).name, [name for name in wheel.namelist() if "kernel_cache" in name]

    name, kernels = build_wheel("raise SystemExit(3)")
    assert name.endswith("py3-none-any.whl") and kernels == []
    assert "failed with exit code 3" in "".join(capfd.readouterr())
    name, kernels = build_wheel("import pathlib, sys; pathlib.Path(sys.argv[1], 'built.kernel').touch()")
    assert f"-cp3{sys.version_info.minor}-" in name and kernels == ["sb3_pg/kernel_cache/built.kernel"]
