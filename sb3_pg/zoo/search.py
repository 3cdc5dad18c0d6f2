"""
Optuna search spaces.

Suitable learning rates differ by a factor of 1,000 between a table and a network, so each range is centered on the
value in the untuned model. The variant (policy, features, critic, baseline) is never searched.
"""

from typing import Any

from optuna import Trial

from sb3_pg.settings import Around, Between
from sb3_pg.settings.schedules import get_linear_parameters
from sb3_pg.settings.shared import RATE_RANGE

#: The prefix of a trial parameter that is the initial value of a linear schedule to zero.
_LINEAR_SCHEDULE_PREFIX = "initial_"


def sample_hyperparameters(model: Any, trial: Trial, *_: Any, search_log_std: bool = True) -> dict[str, Any]:
    """
    Sample the constructor arguments of one trial. With ``model`` bound, this has the signature of a Zoo sampler.

    :param model: The untuned model, on whose hyperparameters the ranges are centered
    :param trial: The Optuna trial that suggests the values
    :param search_log_std: Whether to search ``log_std_init``. The trial must then use the model's ``policy_kwargs``.
    :return: The constructor arguments, as YAML-serializable values
    """
    settings = model.settings
    for name, option in model.get_options().items():
        search_range = option.search(settings) if callable(option.search) else option.search
        # The textbook preset has no traces or entropy bonus and treats gamma as given, so only its rates are searched.
        if (
            search_range is not None
            and not option.get_unmet_requirement(settings)
            and (search_range is RATE_RANGE or not model.textbook)
        ):
            _suggest_parameter(trial, name, getattr(settings, name), search_range)
    if not model.textbook and 0.8 < model.gamma < 1 and not getattr(model, "average_reward", False):
        _suggest_parameter(trial, "one_minus_gamma", 1 - model.gamma, Around(5))
    if search_log_std and model.policy.actions.box_width and model.action_noise is None:
        trial.suggest_float("log_std_init", model.policy.log_std_init - 1.5, model.policy.log_std_init + 0.5)
    arguments = convert_trial_params(trial.params)
    if "policy_kwargs" in arguments:  # The Zoo would replace the entry's policy_kwargs instead of merging.
        arguments["policy_kwargs"] = {**model.policy_kwargs, **arguments["policy_kwargs"]}
    return arguments


def sample_around_defaults(algorithm: Any, trial: Trial, *_: Any) -> dict[str, Any]:
    """Sample around ``MlpPolicy``'s defaults. Used by custom launchers, in which the untuned model is unknown."""
    return sample_hyperparameters(algorithm("MlpPolicy", "Pendulum-v1"), trial, search_log_std=False)


def convert_trial_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """
    Convert a trial's parameters to an entry of a hyperparameter file.

    :param sampled_params: ``trial.params``
    """
    arguments: dict[str, Any] = {}
    for name, value in sampled_params.items():
        if name == "one_minus_gamma":
            arguments["gamma"] = 1 - value
        elif name == "log_std_init":
            arguments["policy_kwargs"] = {name: value}
        elif name.startswith(_LINEAR_SCHEDULE_PREFIX):
            arguments[name.removeprefix(_LINEAR_SCHEDULE_PREFIX)] = f"lin_{value}"
        else:
            arguments[name] = value
    return arguments


def _suggest_parameter(trial: Trial, name: str, value: Any, search_range: Around | Between) -> None:
    """Suggest ``name`` in ``search_range`` around ``value``. Skip a rate of 0 and a custom schedule."""
    if (schedule := get_linear_parameters(value)) and schedule[1:] == (0, 1):  # (start, end, end_fraction)
        name, value = _LINEAR_SCHEDULE_PREFIX + name, schedule[0]
    if callable(value):
        return
    if isinstance(search_range, Between):
        trial.suggest_float(name, search_range.low, search_range.high, log=search_range.log)
    elif isinstance(value, int):
        trial.suggest_int(
            name,
            max(search_range.least, int(value / search_range.factor)),
            max(8, int(value * search_range.factor)),
            log=True,
        )
    elif value > 0:
        trial.suggest_float(name, value / search_range.factor, value * search_range.factor, log=True)
