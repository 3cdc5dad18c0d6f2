"""Wrappers of the Zoo's three plot commands, with a ``--save`` option."""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt

from sb3_pg.zoo import patches
from sb3_pg.zoo.plot_imports import import_plot_scripts

plots, _RLIABLE_ERROR = import_plot_scripts()


def plot_train(argv: list[str]) -> None:
    """
    Plot the training episodes of each run.

    :param argv: The flags of the Zoo's ``plot_train``, and ``--save FILE``
    """
    _run_plot_script("plot-train", plots.plot_train, _select_runs(argv)[0])


def run_all_plots(argv: list[str]) -> None:
    """
    Plot and tabulate evaluations, averaged over runs.

    :param argv: The flags of the Zoo's ``all_plots``, and ``--save FILE``
    """
    argv, runs_by_env = _select_runs(argv)
    selected_runs = {name: _filter_runs_by_env(name, runs) for name, runs in runs_by_env.items()}
    with patches.patch_empty_table_cells(), patches.patch_run_selection(selected_runs):
        _run_plot_script("all-plots", plots.all_plots, argv)


def plot_from_file(argv: list[str]) -> None:
    """
    Plot the results that ``all-plots -o`` saved.

    :param argv: The flags of the Zoo's ``plot_from_file``, and ``--save FILE``
    """
    try:
        _run_plot_script("plot-from-file", plots.plot_from_file, argv)
    except ImportError as error:
        if "rliable" not in str(error):
            raise
        raise ValueError(f"--rliable cannot import rliable ({_RLIABLE_ERROR}). Run `pip install rliable`.") from error
    except ValueError as error:
        if str(error).startswith("min()"):  # The Zoo calls min() on an empty list if it has skipped every algorithm.
            raise ValueError("plot-from-file needs at least 2 runs of each algorithm, but -i has fewer.") from error
        raise


def _run_plot_script(command: str, script: Callable[[], None], argv: list[str]) -> None:
    """Run the Zoo's plot ``script`` with ``argv``, and write its figures to files if ``--save`` is given."""
    parser = argparse.ArgumentParser(f"sb3-pg {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--save", type=Path, metavar="FILE")
    extra_args, argv = parser.parse_known_args(argv)
    if {"-h", "--help"} & set(argv):
        print(f"sb3-pg {command} takes the options below, and --save FILE to write figures instead of showing them.\n")
    with patches.patch_argv(command, argv), patches.disable_pyplot_show() if extra_args.save else nullcontext():
        script()
    if extra_args.save is not None:
        extra_args.save.parent.mkdir(parents=True, exist_ok=True)
        for index, figure_number in enumerate(plt.get_fignums(), start=1):
            path = extra_args.save if index == 1 else extra_args.save.with_stem(f"{extra_args.save.stem}-{index}")
            plt.figure(figure_number).savefig(path, bbox_inches="tight")
            print(f"Saved {path}")


def _select_runs(argv: list[str]) -> tuple[list[str], dict[str, list[Path]]]:
    """
    Find the runs that ``-a``, ``-e`` and ``-f`` select: each directory whose name contains a value of ``-e``.

    :return: ``argv`` with the environment ids spelled as in directory names, and the run directories for each id
    """
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-a", "--algo", "--algos", nargs="+")
    parser.add_argument("-e", "--env", nargs="+")
    parser.add_argument("-f", "--exp-folder", "--exp-folders", nargs="+", default=["logs"])
    args, _ = parser.parse_known_args(argv)
    if {"-h", "--help"} & set(argv):
        return argv, {}
    if not (args.algo and args.env):
        raise ValueError(f"Both -a ALGORITHM and -e ENV are required, got -a {args.algo} and -e {args.env}.")
    env_names = [env.replace("/", "-") for env in args.env]
    directories = [Path(directory, algo.lower()) for directory in args.exp_folder for algo in args.algo]
    runs_by_env = {}
    for name in env_names:
        runs = [
            run for directory in directories for run in sorted(directory.glob("*")) if name in run.name and run.is_dir()
        ]
        if not runs:
            raise FileNotFoundError(f"No run on {name} in {', '.join(map(str, directories))}.")
        runs_by_env[name] = runs
    return ["-f", "logs", *argv, "-e", *env_names], runs_by_env


def _parse_env_name(run: Path) -> str:
    return re.sub(r"_\d+(_[-0-9a-f]{36})?$", "", run.name)


def _filter_runs_by_env(name: str, runs: list[Path]) -> list[Path]:
    """Return the runs whose environment is ``name``, or else those of the only environment that contains ``name``."""
    runs = [run for run in runs if _parse_env_name(run) == name] or runs
    envs = set(map(_parse_env_name, runs))
    if len(envs) > 1:
        raise ValueError(
            f"-e {name} must match one environment, but matches {' and '.join(sorted(envs))}. Pass the full id."
        )
    for run in runs:
        if (file := run / "evaluations.npz").exists():
            with np.load(file) as evaluations:
                if len(evaluations["timesteps"]) < 2:
                    print(f"Skipping {run}: a curve needs two evaluations. Lower --eval-freq.", file=sys.stderr)
    return runs
