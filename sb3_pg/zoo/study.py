"""Save the best trial of ``sb3-pg train -optimize`` as a hyperparameter file, and print commands that use it."""

import itertools
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from optuna import Study
from rl_zoo3.exp_manager import EnvironmentName

from sb3_pg.zoo.tuned_config import apply_trial_params, serialize_entry


def save_best_trial(study: Study, entry: dict[str, Any], args: Namespace) -> None:
    """
    Write the best trial's entry to a new file next to the study's report, and print the commands that use it.

    :param study: The finished study
    :param entry: The study's base entry, including ``n_timesteps`` and ``env_kwargs``
    :param args: The parsed arguments of ``train``
    """
    best_trial = study.best_trial
    text, omitted_keys = serialize_entry(args.env, apply_trial_params(args.algo, entry, best_trial.params))
    summary = f"trial {best_trial.number}, the best of {len(study.trials)}, scored {best_trial.value:.4g}"
    text = f"# {args.algo}: {summary}.\n{text}"
    path = _write_numbered_file(Path(args.log_folder, args.algo), f"tuned_{EnvironmentName(args.env)}", text)
    print(f"\nThe best settings are in {path}:\n\n{text}")
    if omitted_keys:
        print(f"Before you use the file, add the keys that could not be serialized: {', '.join(omitted_keys)}.")

    package_args = ["--gym-packages", *args.gym_packages] if args.gym_packages else []
    train_args = ["--algo", args.algo, "--env", args.env, *package_args, "--conf-file", str(path)]
    train_args += ["-f", args.log_folder] if args.log_folder != "logs" else []
    compare_args = ["--algos", args.algo, "--envs", args.env, *package_args, "--conf-file", f"{args.algo}:{path}"]
    if kwargs := entry.get("env_kwargs"):  # The file's env_kwargs apply only to this algorithm.
        compare_args += ["--env-kwargs", *(f"{key}:{value!r}" for key, value in kwargs.items())]
    compare_args += ["-n", str(entry["n_timesteps"]), "--out", "results"]
    print(f"To train with them:\n  sb3-pg train {shlex.join(train_args)}")
    print("The best trial's score is biased upward. To score these settings on new seeds:")
    print(f"  sb3-pg compare {shlex.join(compare_args)}")


def _write_numbered_file(directory: Path, stem: str, text: str) -> Path:
    """Write ``text`` to ``{stem}_{number}.yml`` with the first unused number, and return the path."""
    for number in itertools.count(1):
        path = directory / f"{stem}_{number}.yml"
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
            break
        except FileExistsError:
            continue
    return path
