"""``sb3-pg enjoy`` and ``sb3-pg record-video``: wrappers of the Zoo's scripts that run a trained agent."""

import argparse
import importlib
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_zoo3.enjoy
import rl_zoo3.utils
from rl_zoo3.utils import get_latest_run_id, get_model_path

from sb3_pg.zoo import patches
from sb3_pg.zoo.registry import register


def run_enjoy(argv: list[str]) -> None:
    """
    Run a trained agent.

    :param argv: The flags of ``python -m rl_zoo3.enjoy``
    """
    with _patch_playback_script("enjoy", argv, rl_zoo3.enjoy):
        rl_zoo3.enjoy.enjoy()


def record_video(argv: list[str]) -> None:
    """
    Record a trained agent.

    :param argv: The flags of ``python -m rl_zoo3.record_video``, and ``--gym-packages``, which that script lacks
    """
    parser = argparse.ArgumentParser("sb3-pg record-video", add_help=False, allow_abbrev=False)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    extra_args, argv = parser.parse_known_args(argv)
    if {"-h", "--help"} & set(argv):
        print("sb3-pg record-video takes the options below, and --gym-packages as train does.\n")
    for package in extra_args.gym_packages:
        importlib.import_module(package)
    # The script has no main function. It imports its helpers from rl_zoo3.utils at run time.
    with _patch_playback_script("record-video", argv, rl_zoo3.utils), patches.replace_video_recorder():
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")


@contextmanager
def _patch_playback_script(command: str, argv: list[str], script: ModuleType) -> Iterator[None]:
    """Apply the patches that locate and load a model. ``script`` is the module that provides the Zoo's helpers."""
    register()
    with (
        # Default to the directory that `train` writes. A later -f in argv overrides it.
        patches.patch_argv(command, ["-f", "logs", *argv]),
        patches.patch_key_value_parser(script),
        patches.patch_model_lookup(script, _find_model),
        patches.patch_model_loading(script),
    ):
        yield


def _find_model(exp_id: int, directory: str, algo: str, env_name: Any, *selection_args: Any) -> tuple[str, str, str]:
    """Call ``get_model_path``, and convert its errors to ``FileNotFoundError``, which does not trigger a download."""
    try:
        return get_model_path(exp_id, directory, algo, env_name, *selection_args)
    except (AssertionError, ValueError) as error:
        hints = _describe_available_models(Path(directory, algo), env_name)
        suggestion = "; ".join(hints) or "Train first, or set the log directory with -f"
        raise FileNotFoundError(f"{error}. {suggestion}.") from None


def _describe_available_models(directory: Path, env_name: Any) -> Iterator[str]:
    """Yield a hint with the flags that load the latest existing final model, best model and checkpoint."""
    model_kinds = {
        "final model": (f"{env_name}.zip", ""),
        "best model": ("best_model.zip", " --load-best"),
        "checkpoint": ("rl_model_*_steps.zip", " --load-last-checkpoint"),
    }
    latest_run_id = get_latest_run_id(str(directory), env_name)
    for kind, (pattern, flag) in model_kinds.items():
        for run_id in range(latest_run_id, 0, -1):
            if any((directory / f"{env_name}_{run_id}").glob(pattern)):
                yield f"`--exp-id {run_id}{flag}` loads the latest {kind}"
                break
