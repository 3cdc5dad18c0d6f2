"""The ``sb3-pg`` command. Subcommands are imported lazily, so ``--help`` does not import torch."""

import argparse
import importlib
import os
import sys
import traceback

#: name -> (``module:function`` that takes the remaining arguments, summary)
COMMANDS = {
    "train": ("sb3_pg.zoo.training:run_train", "train or tune an agent (every flag of the RL Zoo's train)"),
    "enjoy": ("sb3_pg.zoo.playback:run_enjoy", "run a trained agent (every flag of the RL Zoo's enjoy)"),
    "compare": ("sb3_pg.cli.compare:main", "run several algorithms over seeds and write a report"),
    "explain": ("sb3_pg.cli.explain:main", "show a policy as a table of gains or a picture"),
    "export": ("sb3_pg.cli.export:main", "write a policy as a NumPy or ONNX file"),
    "precompile": ("sb3_pg.cli.precompile:main", "compile every kernel for this CPU, as in a container image"),
    "record-video": ("sb3_pg.zoo.playback:record_video", "record a trained agent"),
    "plot-train": ("sb3_pg.zoo.plots:plot_train", "plot the training episodes of each run"),
    "all-plots": ("sb3_pg.zoo.plots:run_all_plots", "plot and tabulate evaluations, averaged over runs"),
    "plot-from-file": ("sb3_pg.zoo.plots:plot_from_file", "plot the results that all-plots saved"),
}


def main(argv: list[str] | None = None) -> None:
    """
    Run one subcommand.

    :param argv: The arguments after ``sb3-pg``; by default, those of this process
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="sb3-pg",
        usage="%(prog)s COMMAND [options]",
        description="Classical policy gradients for Stable-Baselines3: reinforce, ac, dpg and npg.\n\ncommands:\n"
        + "\n".join(f"  {name:16}{summary}" for name, (_, summary) in COMMANDS.items()),
        epilog="`sb3-pg COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    # The Zoo spells its commands with underscores.
    parser.add_argument(
        "command", type=lambda name: name.replace("_", "-"), choices=list(COMMANDS), help=argparse.SUPPRESS
    )
    command = parser.parse_args(argv[:1] or ["--help"]).command

    # Like `python -m`, allow imports of the user's environments, wrappers and policies from the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    module_name, function_name = COMMANDS[command][0].split(":")
    run_command = getattr(importlib.import_module(module_name), function_name)
    try:
        run_command(argv[1:])
    except (AssertionError, OSError, TypeError, ValueError) as error:
        if sys.flags.dev_mode or not _is_usage_error(error):
            raise
        sys.exit(f"sb3-pg {command}: error: {error}")


def _is_usage_error(error: Exception) -> bool:
    """Return whether ``error`` has a message and was raised by sb3_pg, SB3 or the Zoo rather than by user code."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return bool(str(error)) and package in ("sb3_pg", "rl_zoo3", "stable_baselines3")
