"""
Measure the first run after an installation, the cost of a cache miss, and the memory growth in a long run.

The script builds a wheel, and installs it in a temporary directory. Each measurement is a new process with an empty
cache. The parts are ``first``, ``miss``, ``user``, ``solve``, ``native`` and ``memory``.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from common import ROOT, ResultStore, create_argument_parser, print_table

#: An algorithm, a policy or the features of a linear one, and an environment.
CASES = [
    ("REINFORCE", "MlpPolicy", "CartPole-v1"),
    ("ActorCritic", "MlpPolicy", "CartPole-v1"),
    ("ActorCritic", "tiles", "sb3_pg/Pendulum-v1"),
    ("DPG", "MlpPolicy", "Pendulum-v1"),
    ("DPG", "LinearPolicy", "sb3_pg/LQR-v0"),
    ("NPG", "MlpPolicy", "sb3_pg/Acrobot-v1"),
]
USER_CASES = [("ActorCritic", "MlpPolicy", "user"), ("user", "MlpPolicy", "CartPole-v1")]
SOLVE_CASES = [("ActorCritic", "CartPole-v1"), ("PPO", "CartPole-v1"), ("DPG", "Pendulum-v1"), ("PPO", "Pendulum-v1")]
RUNNER_PATH = ROOT / "benchmarks" / "runners" / "first_run.py"
SEEDS = range(100, 103)
#: A name and its value in seconds, unless the name states another unit.
Measurement = tuple[str, float]


def run_python(*arguments: Any, **kwargs: Any) -> str:
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **kwargs)
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout


def time_python(*arguments: Any) -> float:
    start_time = time.perf_counter()
    run_python(*arguments)
    return time.perf_counter() - start_time


class Installation:
    """A wheel of the working tree, installed in ``directory``."""

    def __init__(self, directory: Path):
        self.directory, self.site_directory = directory, directory / "site"
        self.build_seconds = time_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
        (self.wheel_path,) = directory.glob("*.whl")
        run_python("-m", "pip", "install", "--no-deps", "--target", self.site_directory, self.wheel_path)

    def create_cache(self) -> str:
        return tempfile.mkdtemp(dir=self.directory)

    def get_options(self, cache: str | None = None) -> dict[str, Any]:
        """Return the arguments of a subprocess that uses the installation, by default with an empty cache."""
        variables = {"PYTHONPATH": str(self.site_directory), "NUMBA_CACHE_DIR": cache or self.create_cache()}
        return {"env": os.environ | variables, "cwd": self.directory}

    def measure(self, *arguments: Any, cache: str | None = None) -> Any:
        """Call a function of the runner in a new process."""
        return json.loads(run_python(RUNNER_PATH, *arguments, **self.get_options(cache)))


def measure_first_runs(installation: Installation) -> Iterator[Measurement]:
    yield "import stable_baselines3", median(time_python("-c", "import stable_baselines3") for _ in range(5))
    yield "build the wheel", installation.build_seconds
    yield "wheel, MB", installation.wheel_path.stat().st_size / 1e6
    for case in CASES:
        yield " ".join(case), installation.measure("time_first_run", *case)


def measure_misses(installation: Installation) -> Iterator[Measurement]:
    kernel_directory = installation.site_directory / "sb3_pg" / "kernel_cache"
    hidden_directory = shutil.move(kernel_directory, installation.directory / "hidden")
    for case in CASES:
        yield " ".join(case), installation.measure("time_first_run", *case)
    shutil.move(hidden_directory, kernel_directory)


def measure_user_code(installation: Installation) -> Iterator[Measurement]:
    for case in USER_CASES:
        cache = installation.create_cache()
        for process in ("first", "second"):
            yield f"{' '.join(case)}, {process} process", installation.measure("time_first_run", *case, cache=cache)


def measure_solutions(installation: Installation) -> Iterator[Measurement]:
    for case in SOLVE_CASES:
        runs = [installation.measure("time_solution", *case, seed, time.time()) for seed in SEEDS]
        yield " ".join(case), median(run["seconds"] for run in runs)
        yield f"{' '.join(case)}, seeds solved", sum(run["solved"] for run in runs)


def compare_with_native(installation: Installation) -> Iterator[Measurement]:
    """Alternate between two processes, so that a change of the machine's speed affects both."""
    options: dict[str, Any] = dict(
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **installation.get_options()
    )
    command = [sys.executable, RUNNER_PATH, "serve_step_times"]

    def time_steps(process: Any, case: str) -> float:
        print(case, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with (
        subprocess.Popen([*command, ""], **options) as shipped,
        subprocess.Popen([*command, installation.create_cache()], **options) as native,
    ):
        for algorithm, policy, env in CASES:
            case = f"{algorithm} {policy} sb3_pg/{env.removeprefix('sb3_pg/')}"
            ratios = [time_steps(native, case) / time_steps(shipped, case) for _ in range(21)]
            yield f"{case}, shipped rate / native rate", median(ratios)
        for process in (shipped, native):
            process.communicate()


def measure_memory(installation: Installation) -> Iterator[Measurement]:
    for wrapper in ("Monitor", "no Monitor"):
        yield f"{wrapper}, MB", installation.measure("measure_memory_growth", wrapper)


PARTS = {
    "first": measure_first_runs,
    "miss": measure_misses,
    "user": measure_user_code,
    "solve": measure_solutions,
    "native": compare_with_native,
    "memory": measure_memory,
}


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    results = ResultStore("startup", ["part", "case"])
    if not args.table:
        with tempfile.TemporaryDirectory() as directory:
            installation = Installation(Path(directory))
            for part in filter(args.filter.search, PARTS):
                for case, value in PARTS[part](installation):
                    results.add_row({"part": part, "case": case, "value": value})
    print_table(
        ["Part", "Case", "Measured"], [[row["part"], row["case"], row["value"]] for row in results.select_rows()]
    )


if __name__ == "__main__":
    main()
