"""Reading of the ``config.yml`` of an RL Zoo run, without importing the Zoo or the classes that the file names."""

from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg.inference.history import HISTORY_WRAPPER_PATTERN
from sb3_pg.loop.vector_envs.description import WrapperRecord
from sb3_pg.policies import Policy


def find_zoo_config(model_path: Path) -> Path | None:
    """Return the path of the ``config.yml`` of the Zoo run that contains ``model_path``, or None if there is none."""
    run_directory = model_path.resolve().parent
    for config_path in sorted(run_directory.glob("*/config.yml")):
        env_name = config_path.parent.name
        matches_env_name = model_path.stem == env_name or run_directory.name.startswith(f"{env_name}_")
        if matches_env_name or config_path.with_name("args.yml").exists():
            return config_path
    return None


def read_zoo_config(config_path: Path) -> dict[str, Any]:
    """Parse ``config_path``, leaving every scalar as a string."""
    try:
        # The Zoo dumps an OrderedDict with Python tags. BaseLoader ignores tags, so it imports nothing.
        config = yaml.load(config_path.read_bytes(), yaml.BaseLoader)
        return dict(config[0] if isinstance(config, list) else config)
    except (yaml.YAMLError, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{config_path} is not a valid Zoo configuration: {error}") from None


def get_zoo_wrapper_names(config: dict[str, Any]) -> list[str]:
    """Return the class paths of the wrappers in ``config``, except ``History`` and ``VecFrameStack``."""
    names: list[str] = []
    for key in ("env_wrapper", "vec_env_wrapper"):
        entries = config.get(key, [])
        for entry in entries if isinstance(entries, list) else [entries]:
            names += list(entry) if isinstance(entry, dict) else [] if entry == "null" else [str(entry) or key]
    return [name for name in names if not (HISTORY_WRAPPER_PATTERN.fullmatch(name) or name.endswith(".VecFrameStack"))]


def infer_env_layers(config: dict[str, Any], policy: Policy) -> list[WrapperRecord]:
    """Return the environment description that ``frame_stack`` implies. The Zoo stacks frames after normalizing them."""
    if not str(config.get("frame_stack")).isdecimal():
        return []
    channels_first = [is_image_space(part.space) for part in policy.observations.components]
    frame_stack = {"name": "VecFrameStack", "frames": int(config["frame_stack"]), "channels_first": channels_first}
    return [frame_stack, {"name": f"{VecNormalize.__module__}.VecNormalize"}, {"name": "the environment"}]
