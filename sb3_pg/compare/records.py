"""Data classes and constants that the stages of a comparison share."""

import math
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec
    from pandas import DataFrame
    from stable_baselines3.common.base_class import BaseAlgorithm

    from sb3_pg.inference.episode import Episode

#: SB3 seeds environment i of a run with ``seed + i``, so runs with neighbouring seeds would share start states.
SEED_SPACING = 1000
#: Evaluation episode i of every run starts from ``reset(seed=EVAL_SEED + i)``.
EVAL_SEED = 1_000_000_000
#: Offset of the training and evaluation seeds of sweep and tuning runs. The best hyperparameters are therefore scored
#: on seeds and start states that were not used to select them.
SEARCH_SEED_OFFSET = 1_000_000

FINISHED, FAILED, UNFINISHED, SKIPPED = "finished", "failed", "unfinished", "skipped"
#: The value of the column "settings" for a controller
CONTROLLER = "controller"


class Variant(NamedTuple):
    """
    An algorithm with hyperparameter overrides. A plain tuple of the same fields is also accepted.

    :param algo: A Zoo name such as ``"ppo"``, an SB3 algorithm class, or its dotted path
    :param hyperparams: Keys of a Zoo YAML entry; each replaces the key of that name
    :param zoo_settings: Start from the algorithm's Zoo entry. If False, start from its constructor's defaults.
    :param per_env: Further keys for some of the environments, by their names in the report
    """

    algo: "str | type[BaseAlgorithm]"
    hyperparams: dict[str, Any] | None = None
    zoo_settings: bool = True
    per_env: dict[str, dict[str, Any]] | None = None


@dataclass(frozen=True)
class EvaluationConfig:
    """The training budget and evaluation options of all runs on an environment. Exactly one budget is set."""

    n_timesteps: int | None
    seconds: float | None
    evaluations: int
    eval_episodes: int
    eval_max_steps: int | None
    deterministic: bool | None


@dataclass(frozen=True)
class ComparisonRequest:
    """The validated arguments of :func:`compare`, and the command line or Python call that reproduces it."""

    algos: Any
    envs: Any
    evaluation: EvaluationConfig
    out: Path
    seeds: int
    conf_file: Any
    env_kwargs: dict[str, Any]
    sweep: dict[str, list[Any]]
    tune: int | None
    controllers: Any
    target: Any
    gym_packages: list[str]
    workers: int | None
    scheduler: str | None
    verbose: int
    command: str


@dataclass(frozen=True)
class EnvConfig:
    """The specification of an environment. ``policy`` is the policy name that suits its observation space."""

    name: str
    directory_name: str
    spec: "EnvSpec"
    time_limit: int | None
    reward_threshold: float | None
    fingerprint: str
    policy: str = "MlpPolicy"
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class ExperimentConfig:
    """One algorithm or variant on one environment. Its runs are stored under ``directory``."""

    name: str
    algo: str
    algo_class: "type[BaseAlgorithm]"
    env_config: EnvConfig
    hyperparams: dict[str, Any]
    #: The source of the hyperparameters as a short label. ``origin`` is the full description.
    source_label: str
    directory: Path
    evaluation: EvaluationConfig
    origin: str = ""
    #: Whether the hyperparameter file has no entry specific to the environment
    uses_default_entry: bool = False
    #: Whether the entry is from the user's ``conf_file``
    uses_conf_file: bool = False
    #: The hyperparameters that the variant sets
    overrides: dict[str, Any] = field(default_factory=dict)
    #: The hyperparameters that a sweep sets
    sweep_values: dict[str, Any] = field(default_factory=dict)
    #: Which of "observations", "rewards" and "actions" the comparison scales
    scaled_quantities: list[str] = field(default_factory=list)
    unscaled_hyperparams: dict[str, Any] = field(default_factory=dict)
    first_seed: int = 0
    fingerprint: str = ""
    #: Empty unless it cannot run on the environment
    skip_reason: str = ""

    @property
    def settings_label(self) -> str:
        return self.source_label + ", scaled" * bool(self.scaled_quantities) + ", changed" * bool(self.overrides)

    @property
    def is_search(self) -> bool:
        """Whether the runs belong to a hyperparameter search, and therefore store only their scores."""
        return self.first_seed >= SEARCH_SEED_OFFSET

    @property
    def display_name(self) -> str:
        return f"{self.name!r} on {self.env_config.name!r}"


@dataclass(frozen=True)
class TrainingJob:
    """One run of an experiment. ``run_number`` starts at 1, as in the Zoo's directory names."""

    experiment: ExperimentConfig
    run_number: int

    @property
    def seed(self) -> int:
        return self.experiment.first_seed + (self.run_number - 1) * SEED_SPACING

    @property
    def eval_seed(self) -> int:
        return EVAL_SEED + SEARCH_SEED_OFFSET * self.experiment.is_search

    @property
    def directory(self) -> Path:
        return self.experiment.directory / f"{self.experiment.env_config.directory_name}_{self.run_number}"


@dataclass
class RunResult:
    """
    The result of a job. The field names are the keys of ``run.json``, except ``sources``.

    ``steps``, ``seconds`` and ``scores`` have one entry per evaluation. A failed run raised an exception during
    training and is stored; an unfinished run is retried. ``warnings`` has the first warning of each kind, and
    ``sources`` the stamps of the run's dependencies.
    """

    status: str
    reason: str = ""
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    cut_episodes: int = 0
    warnings: list[str] = field(default_factory=list)
    cpu_share: float = 1.0
    worker: str = ""
    platform: dict[str, str] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)


#: A run's result, and the contents of its files by relative path
RunOutput = tuple[RunResult, dict[str, bytes]]
JobResults = list[tuple[TrainingJob, RunResult]]


@dataclass
class SearchResult:
    """
    The result of a sweep or of tuning. ``table`` has one row per grid point or trial.

    ``best_experiments`` has each experiment with its best hyperparameters. Only a sweep sets the optional fields.
    """

    best_experiments: list[ExperimentConfig]
    results: JobResults
    table: "DataFrame"
    notes: list[str]
    grid: dict[str, list[Any]] = field(default_factory=dict)
    candidates: list[ExperimentConfig] = field(default_factory=list)
    runs: "DataFrame | None" = None
    curves: "DataFrame | None" = None


@dataclass
class ControllerResult:
    """The mean return and first episode of a controller on one environment, or the reason that it was skipped."""

    name: str
    env: str
    origin: str
    score: float = math.nan
    episode: "Episode | None" = None
    #: Empty unless it cannot run on the environment
    skip_reason: str = ""


@dataclass(frozen=True)
class Comparison:
    """
    The results of :func:`compare`.

    :param summary: One row per algorithm and environment
    :param runs: One row per run
    :param pairwise: The probability that one algorithm beats another
    :param curves: The points of the learning curves
    :param report: The path of ``report.html``
    :param sweep: One row for each setting of each algorithm, if there was a sweep
    :param trials: One row per trial, if there was tuning
    """

    summary: "DataFrame"
    runs: "DataFrame"
    pairwise: "DataFrame"
    curves: "DataFrame"
    report: Path
    sweep: "DataFrame | None" = None
    trials: "DataFrame | None" = None


def normalize_warning(message: str) -> str:
    """Replace each number in ``message`` with 0, so that warnings that differ only in numbers are equal."""
    return re.sub(r"[-+]?\d[\d,.]*", "0", message)


def format_error(error: BaseException) -> str:
    """Format ``error`` as one line of at most 400 characters. Some torch errors contain an entire tensor."""
    return textwrap.shorten(f"{type(error).__name__}: {error}".removesuffix(": "), 400)
