"""Format the best hyperparameters of a search as Zoo files and training commands."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from rl_zoo3 import ALGOS

from sb3_pg.compare.names import get_config_file_name
from sb3_pg.compare.planning.environments import get_entry_name
from sb3_pg.compare.records import SearchResult
from sb3_pg.zoo.tuned_config import serialize_entry


def format_config_files(search: SearchResult) -> dict[str, bytes]:
    """Return the contents of each algorithm's hyperparameter file, keyed by file name."""
    texts: dict[str, str] = {}
    for experiment in (experiment for experiment in search.best_experiments if not experiment.skip_reason):
        # `train` requires a budget in steps. Under a budget in seconds, use the largest step count of the search.
        final_steps = (
            step
            for job, run in search.results
            if job.experiment.env_config is experiment.env_config
            for step in run.steps[-1:]
        )
        steps = experiment.evaluation.n_timesteps or max(1, max(final_steps, default=1))
        entry = {"policy": experiment.hyperparams["policy"], "n_timesteps": steps, **experiment.hyperparams}
        texts[get_config_file_name(experiment.name)] = (
            texts.get(get_config_file_name(experiment.name), "")
            + serialize_entry(get_entry_name(experiment.env_config), entry)[0]
        )
    return {name: text.encode() for name, text in texts.items()}


def format_train_commands(search: SearchResult, output_directory: Path, gym_packages: list[str]) -> Iterator[str]:
    """Yield a ``train`` command for each best experiment whose algorithm and environment are registered."""
    for experiment in search.best_experiments:
        if (
            not experiment.skip_reason
            and ALGOS.get(experiment.algo) is experiment.algo_class
            and get_entry_name(experiment.env_config) == experiment.env_config.spec.id
        ):
            packages = [*gym_packages, *filter(None, [experiment.env_config.name.rpartition(":")[0]])]
            arguments = [
                "--algo",
                experiment.algo,
                "--env",
                experiment.env_config.spec.id,
                "--conf-file",
                str(output_directory / get_config_file_name(experiment.name)),
            ]
            yield shlex.join(["sb3-pg", "train", *arguments, *(["--gym-packages", *packages] if packages else [])])
