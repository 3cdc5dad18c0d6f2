"""Detect observation spaces that SB3 does not support, and suggest a wrapper that converts them."""

from gymnasium import spaces


def check_observation_space(space: spaces.Space) -> None:
    """Raise ``ValueError`` unless ``space`` is an array space, or a flat ``Dict`` or ``Tuple`` of array spaces."""
    if isinstance(space, spaces.Dict):
        subspaces = {f"The observation's {key!r}": subspace for key, subspace in space.items()}
    elif isinstance(space, spaces.Tuple):
        subspaces = {f"Element {index} of the observation": subspace for index, subspace in enumerate(space)}
    else:
        subspaces = {"The observation": space}
    for name, subspace in subspaces.items():
        if subspace.shape is None:
            raise ValueError(
                f"{name} must be a numeric array, got a {type(subspace).__name__}. {_suggest_wrapper(space, subspace)}"
            )


def _suggest_wrapper(space: spaces.Space, subspace: spaces.Space) -> str:
    """Return the sentence of the error message that names a wrapper for the unsupported ``subspace``."""
    if type(subspace).__module__.startswith("minigrid."):
        wrapper = "minigrid.wrappers.FlatObsWrapper"
    elif _is_flattenable(space):
        wrapper = "gymnasium.wrappers.FlattenObservation"
    else:
        return "Set env_wrapper, in the entry or in --hyperparams, to a wrapper that encodes or removes it."
    return f"Add --hyperparams env_wrapper:{wrapper}"


def _is_flattenable(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # A custom space may not implement the property.
        return False
