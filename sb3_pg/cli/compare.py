"""Parse the arguments of ``sb3-pg compare``."""

import argparse
import ast
import os
import sys
from collections.abc import Iterator
from typing import Any

from sb3_pg.compare.api import compare
from sb3_pg.compare.records import FAILED, UNFINISHED
from sb3_pg.compare.reporting.command_line import parse_sweep_values


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sb3-pg compare",
        description="Train algorithms on environments over several seeds, and write tables, figures and report.html. "
        "Stored runs are reused.",
        argument_default=argparse.SUPPRESS,
    )
    add_argument = parser.add_argument
    add_argument(
        "--algos", nargs="+", required=True, metavar="NAME", help="Zoo names (reinforce, ac, dpg, npg, ppo, ...)"
    )
    add_argument("--envs", nargs="+", required=True, metavar="ID", help="Gymnasium ids")
    add_argument("--out", required=True, metavar="DIR", help="output directory for the runs and the report")
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("-n", "--n-timesteps", metavar="N", help="budget of a run in environment steps")
    budget.add_argument("--seconds", metavar="S", help="budget of a run in seconds of training")
    add_argument("--seeds", metavar="N", help="number of runs of each algorithm on each environment (default: 10)")
    add_argument("-conf", "--conf-file", nargs="+", metavar="[ALGO:]FILE", help="hyperparameter files, as for train")
    add_argument("--env-kwargs", nargs="+", metavar="KEY:VALUE", help="arguments for the environments, as for train")
    search = parser.add_mutually_exclusive_group()
    search.add_argument("--sweep", nargs="+", metavar="KEY:VALUE,VALUE", help="try every combination of these settings")
    search.add_argument("--tune", metavar="N", help="number of Optuna trials for each algorithm")
    add_argument(
        "--controllers", nargs="+", metavar="SOURCE", help="fixed policies: MODULE:FUNCTION, MODEL.zip or EXPORTED.py"
    )
    add_argument("--evaluations", metavar="N", help="evaluations in a run (default: 20)")
    add_argument("--eval-episodes", metavar="N", help="episodes in an evaluation (default: 10)")
    add_argument(
        "--eval-max-steps", metavar="N", help="time limit in evaluation (default: the environment's, or else 10000)"
    )
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--deterministic", action="store_true", help="evaluate the most likely actions (usual default)"
    )
    actions.add_argument("--stochastic", dest="deterministic", action="store_false", help="evaluate sampled actions")
    add_argument("--target", nargs="+", metavar="[ID:]SCORE", help="return to reach (default: the reward threshold)")
    add_argument("--workers", metavar="N", help="number of processes (default: one per core)")
    add_argument("--scheduler", metavar="ADDRESS", help="send the runs to this Dask scheduler")
    add_argument("--gym-packages", nargs="+", metavar="MODULE", help="modules to import, which register environments")
    return parser


def _split_key_values(flag: str, items: list[str], syntax: str) -> Iterator[tuple[str, str]]:
    """Split each item at its first colon. Raise ``ValueError`` for a malformed item or a duplicate key."""
    keys = set()
    for item in items:
        key, _, text = item.partition(":")
        if not (key and text):
            raise ValueError(f"{flag} expects {syntax}, with a colon and no spaces, got {item!r}.")
        if key in keys:
            raise ValueError(f"{flag} expects unique keys, got {key!r} twice.")
        keys.add(key)
        yield key, text


def _parse_conf_files(items: list[str]) -> dict[str, str] | str:
    """Parse ``--conf-file`` into a path for each algorithm, or one path for all."""
    if len(items) == 1 and (":" not in items[0] or os.path.exists(items[0])):
        return items[0]
    return dict(_split_key_values("--conf-file", items, "ALGO:FILE"))


def _parse_env_kwargs(items: list[str]) -> dict[str, Any]:
    """Parse ``--env-kwargs``, whose values are Python expressions, as for ``train``."""
    return {key: _evaluate_expression(key, text) for key, text in _split_key_values("--env-kwargs", items, "KEY:VALUE")}


def _evaluate_expression(key: str, text: str) -> Any:
    """Evaluate ``text`` as a literal, or else in the namespace of ``rl_zoo3.utils``."""
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        import rl_zoo3.utils  # This import takes seconds, so literals avoid it.

    try:
        return eval(text, dict(vars(rl_zoo3.utils)))
    except (AttributeError, NameError, SyntaxError) as error:
        raise ValueError(
            f"--env-kwargs expects a Python expression for {key}, got {text!r} ({error}). "
            f"Write a string as {key}:\"'{text}'\"."
        ) from None


def _parse_sweep(items: list[str]) -> dict[str, list[Any]]:
    """Parse ``--sweep`` into a list of values for each key."""
    return {key: parse_sweep_values(text) for key, text in _split_key_values("--sweep", items, "KEY:VALUE,VALUE,...")}


def main(argv: list[str]) -> None:
    """
    Run a comparison. The exit status is 1 if a run failed or is unfinished, and 130 after Ctrl-C.

    :param argv: The arguments after ``sb3-pg compare``
    """
    parser = _build_parser()
    options = vars(parser.parse_args(argv))
    if targets := options.get("target"):
        if all(":" in target for target in targets):
            options["target"] = dict(target.rsplit(":", 1) for target in targets)
        elif len(targets) == 1:
            options["target"] = targets[0]
        else:
            parser.error(f"--target expects one SCORE, or ID:SCORE for each environment, got {targets}")
    parsers = {"conf_file": _parse_conf_files, "env_kwargs": _parse_env_kwargs, "sweep": _parse_sweep}
    options |= {name: parse(options[name]) for name, parse in parsers.items() if name in options}
    try:
        comparison = compare(**options)
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to execute the missing runs.", file=sys.stderr)
        sys.exit(130)
    # Failed runs in a search are expected, and do not affect the exit status.
    run_tables = [table for table in (comparison.runs, comparison.trials) if table is not None]
    if comparison.summary[FAILED].any() or any((table.status == UNFINISHED).any() for table in run_tables):
        sys.exit(1)
