"""Register sb3_pg's algorithms with the Zoo, and locate their hyperparameter files."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import sb3_pg

#: Zoo name -> class name in ``sb3_pg``
ALGORITHMS = {"reinforce": "REINFORCE", "ac": "ActorCritic", "dpg": "DPG", "npg": "NPG"}


def register() -> None:
    """
    Add the four algorithms and their search spaces to the Zoo's registries. The function is idempotent.

    This imports the Zoo, which replaces Gymnasium's ``TimeLimit`` for the whole process.
    """
    from rl_zoo3 import ALGOS
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_pg.zoo import search

    for name, class_name in ALGORITHMS.items():
        ALGOS[name] = getattr(sb3_pg, class_name)
        HYPERPARAMS_SAMPLER[name] = partial(search.sample_around_defaults, ALGOS[name])
        HYPERPARAMS_CONVERTER[name] = search.convert_trial_params


def hyperparams_file(algo: str) -> Path:
    """
    Find the default hyperparameter file of an algorithm.

    :param algo: The Zoo name of an sb3_pg algorithm or of one of the Zoo's own, such as ``ppo``
    :return: The path of its YAML file
    """
    if algo in ALGORITHMS:
        package_directory = Path(sb3_pg.__file__).parent
        # The directory is inside the package in a wheel, and next to it in a source checkout.
        root = package_directory if (package_directory / "hyperparams").is_dir() else package_directory.parent
        return root / "hyperparams" / f"{algo}.yml"
    zoo_spec = find_spec("rl_zoo3")
    assert zoo_spec is not None and zoo_spec.origin is not None, "rl-zoo3 is not installed"
    files = {path.stem: path for path in Path(zoo_spec.origin).with_name("hyperparams").glob("*.yml")}
    if algo not in files:
        raise ValueError(
            f"No hyperparameter file for {algo!r}. Choose from {', '.join([*ALGORITHMS, *sorted(files)])}."
        )
    return files[algo]
