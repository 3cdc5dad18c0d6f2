"""The base class of every algorithm. It implements SB3's interface, and delegates the work to other modules."""

import math
from collections.abc import Iterable
from copy import copy
from functools import partial
from operator import is_
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_pg import checks
from sb3_pg.algorithms import custom_rules, policy_setup
from sb3_pg.algorithms.arguments import TEXTBOOK_POLICY_KWARGS, filter_supported_arguments
from sb3_pg.algorithms.hyperparameters import HyperparameterTracker
from sb3_pg.algorithms.serialization import model_file
from sb3_pg.collection.batch_collector import BatchCollector
from sb3_pg.collection.collector import Collector
from sb3_pg.collection.factory import create_collector
from sb3_pg.envs.spaces import count_box_components
from sb3_pg.generators import GLOBAL_GENERATOR_LOCK
from sb3_pg.loop.diagnostics import TrainingDiagnostics
from sb3_pg.loop.metrics import write_metrics
from sb3_pg.loop.rollout_buffer import BatchBuffer
from sb3_pg.loop.runner import TrainingRunner
from sb3_pg.loop.vector_envs import as_vec_env
from sb3_pg.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, Policy
from sb3_pg.rules.base import BaseRule
from sb3_pg.settings import AUTO, get_declared_options
from sb3_pg.settings.options import Option
from sb3_pg.settings.resolver import HyperparameterResolver


class PolicyGradient(BaseAlgorithm):
    """The base class of every algorithm. A subclass sets ``rule_class`` to its update rule.

    The algorithm's options are the fields of the rule's ``settings_class``. Each is an attribute of the model.

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of one.
    :param env: The environment, or its Gymnasium id.
    :param learning_rate: The actor's learning rate, or a function of the progress remaining.
    :param stats_window_size: The number of episodes that the ``rollout/`` metrics average over.
    :param tensorboard_log: The directory for TensorBoard logs, or None.
    :param policy_kwargs: Further arguments of the policy's constructor.
    :param verbose: 1 prints the metrics and the back ends.
    :param seed: Seeds the initial weights, the environment and the model's random generators.
    :param device: A torch device. ``"auto"`` selects a GPU only for a large policy.
    :param options: The values of the options. ``"auto"`` selects a default that depends on the other arguments.
    """

    #: The update rule. A class with several variants sets the simplest here, and overrides ``select_rule``.
    rule_class: ClassVar[type[BaseRule]]
    policy_aliases: ClassVar[dict[str, Any]] = {
        policy.__name__: policy for policy in (LinearPolicy, MlpPolicy, CnnPolicy, MultiInputPolicy)
    }
    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (
        spaces.Box,
        spaces.Discrete,
        spaces.MultiDiscrete,
        spaces.MultiBinary,
        spaces.Tuple,
        spaces.Dict,
    )
    policy: Policy
    policy_class: type[Policy]
    rng: np.random.Generator
    _last_obs: Any  # SB3's annotation omits Tuple observations.
    _collector: Collector | None = None
    #: The learning state of a copied model, until its collector is built.
    _collector_state: dict[str, np.ndarray] | None = None
    _rollout_buffer: BatchBuffer | None = None
    _diagnostics: TrainingDiagnostics | None = None

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = AUTO,
        *,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ):
        custom_rules.check_algorithm_class(type(self))
        options = filter_supported_arguments(options, self.rule_class.settings_class, type(self).__name__)
        if isinstance(policy, str):
            checks.choice(*self.policy_aliases)("policy", policy)
        super().__init__(
            policy_setup.SB3_POLICY_REPLACEMENTS.get(policy, policy),  # type: ignore[arg-type]
            env,
            learning_rate,
            policy_kwargs=policy_kwargs,
            stats_window_size=checks.whole(1)("stats_window_size", stats_window_size),
            tensorboard_log=tensorboard_log,
            device="cpu" if device == "auto" else device,
            verbose=verbose,
            support_multi_env=True,
            seed=seed,
            supported_action_spaces=self.action_spaces,
        )
        vars(self).update(dict.fromkeys(self.get_options(), AUTO), learning_rate=learning_rate, **options)
        self._auto_device = device == "auto"
        self._hyperparameters = HyperparameterTracker()
        #: Maps each option whose default is another option's value to that option's name.
        self._linked_options: dict[str, str] = {}
        if _init_setup_model:
            if env is None:
                raise ValueError("Expected env to be an environment or its id, got None: a new model reads its spaces")
            self._setup_model()

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def _setup_model(self) -> None:
        saved_model: model_file.SavedModel | None = vars(self).pop("_saved_model", None)
        self.seed = checks.optional(checks.whole(0))("seed", self.seed)
        policy_setup.check_policy_arguments(self)
        with GLOBAL_GENERATOR_LOCK:  # The networks are initialised from torch's global generator.
            if saved_model is None:
                policy_setup.prepare_new_policy(self)
                super().set_random_seed(self.seed)
            self._hyperparameters.resolve_options(self, saved_model.overridden_names if saved_model else None)
            policy_setup.check_feature_bounds(self.policy, self._vec_normalize_env)
            if saved_model is None:
                self.policy.normalizer.initial_actor_checksum[0] = self.policy.actor_checksum()
                self._seed_generators(np.random.randint(2**31) if self.seed is None else self.seed)
            else:
                saved_model.restore_runtime_state(self)
        self.policy.place("auto" if self._auto_device else self.device)
        self.device = self.policy.device
        if self.device.type == "cuda" and self.seed is not None:
            th.backends.cudnn.deterministic, th.backends.cudnn.benchmark = True, False
        collector = self._build_collector()
        if saved_model is not None:
            collector.load_state_dict(saved_model.get_validated_state(self, collector.state_dict()))
            self._apply_settings(collector)
        if self.verbose >= 1:
            print(f"Using the {self.policy.runtime().describe_backends()} on {self.device}")

    # Training and prediction

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 5,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for ``total_timesteps`` steps, rounded up to a multiple of the number of environments.

        :param log_interval: Thousands of steps between logs. There is one more log at the end. None disables logs.
        """
        if self.env is None:
            raise ValueError("The model has no environment: call set_env, or pass env to load")
        if hasattr(self.policy, "optimizer") and not self.policy.uses_optimizer:
            raise ValueError(
                "policy.optimizer was assigned, but would be ignored: pass policy_kwargs=dict(optimizer_class=...) "
                "instead"
            )
        tb_log_name = tb_log_name or type(self).__name__
        if total_timesteps != np.inf:
            total_timesteps = checks.whole(0)("total_timesteps", total_timesteps)
        log_interval = checks.optional(checks.whole(1))("log_interval", log_interval)
        self._sync_options()  # An invalid option must raise before the environments and the counters are reset.
        resets_envs = reset_num_timesteps or self._last_obs is None
        if self.policy.protect_given_weights():
            self.collector.start_actor_warmup()
        action_noise, self.action_noise = self.action_noise, None  # SB3 would reset it, even in mid-episode.
        try:
            total_timesteps = self._setup_learn(total_timesteps, None, reset_num_timesteps, tb_log_name)[0]
        finally:
            self.action_noise = action_noise
        callback_locals = dict(locals())
        runner = TrainingRunner(self, resets_envs, log_interval)
        runner.run_training(self._init_callback(callback, progress_bar), callback_locals)
        return self

    def pretrain_critic(self, total_timesteps: int) -> None:
        """Train with the actor frozen, and then reset the step counters to those of a new model."""
        attributes = {name: vars(self)[name] for name in ("verbose", "tensorboard_log", "_n_updates", "_episode_num")}
        self.verbose, self.tensorboard_log = 0, None
        self.rule.actor.hold()
        try:
            self.learn(total_timesteps, log_interval=None)
        finally:
            self.rule.actor.hold(False)
            vars(self).update(attributes, num_timesteps=0, _last_obs=None)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the policy's action, as in SB3. ``action_masks`` follows sb3-contrib's protocol."""
        if action_masks is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def dump_logs(self) -> None:
        """Write the current metrics to the logger."""
        write_metrics(self)

    # Hooks for the built-in algorithms

    def select_rule(self, settings: Any) -> type[BaseRule]:
        """Return the rule of the variant that ``settings`` selects."""
        return self.rule_class

    def get_default_policy_kwargs(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        """Return the defaults that ``policy_kwargs`` overrides."""
        if resolver.textbook:
            return {**TEXTBOOK_POLICY_KWARGS, "critic_features": "same"}
        # The expected squared norm of the action noise is then 1.
        return (
            {"log_std_init": math.log(1 / count_box_components(self.action_space)) / 2}
            if resolver.has_continuous_actions
            else {}
        )

    def get_policy_role(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        """Return the flags that tell the policy which kinds of actor and critic to build."""
        return {}

    def adapt_settings(self, settings: Any) -> Any:
        """Return ``settings`` adapted to the policy and the environments, or raise if they are incompatible."""
        if getattr(settings, "natural", False) and self.policy.uses_optimizer:
            raise ValueError(
                "optimizer_class cannot be used with natural=True, because it would change the step's direction: "
                f"expected None, got {self.policy_kwargs.get('optimizer_class')}"
            )
        return settings

    # Options

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        """Return the declaration of each option, by name."""
        return get_declared_options(cls.rule_class.settings_class)

    @property
    def textbook(self) -> bool:
        """Whether ``preset`` is ``"textbook"``."""
        return self.preset == "textbook"

    @property
    def settings(self) -> Any:
        """The current values of the options."""
        self._sync_options()
        return self._hyperparameters.settings

    def _sync_options(self) -> None:
        """Apply the options that were assigned as attributes since the last call."""
        if self._hyperparameters.has_assignments(self):
            self._hyperparameters.apply_assignments(self, self._update_collector)

    # The collector, which holds the rule

    @property
    def collector(self) -> Collector:
        """The object that selects actions and passes each step's data to the rule. It is rebuilt when it is stale."""
        self._sync_options()
        collector, dependencies = self._collector, self._get_collector_dependencies()
        is_current = len(dependencies) == len(self._collector_dependencies) and all(
            map(is_, dependencies, self._collector_dependencies, strict=True)
        )
        if collector is None or not is_current or len(collector.step.obs) != self.n_envs:
            return self._build_collector()
        return collector

    @property
    def rule(self) -> Any:
        """The update rule. Its fields are the state of learning, such as ``model.rule.actor``."""
        return self.collector.rule

    @property
    def rollout_buffer(self) -> BatchBuffer | None:
        """The current batch as an SB3 buffer, or None for a rule that updates at every step."""
        if self._collector_state is not None:
            self._build_collector()
        return self._rollout_buffer

    def _get_collector_dependencies(self) -> tuple[Any, ...]:
        """Return the objects that the collector refers to. Replacing one makes it stale."""
        return self.policy.runtime(), self.rng

    def _update_collector(self, needs_rebuild: bool) -> None:
        if needs_rebuild or self._collector is None:
            self._build_collector()
        else:
            self._apply_settings(self._collector)

    def _build_collector(self) -> Collector:
        """Build a collector for the current policy and settings, with the learning state of the previous one."""
        state = self._collector_state if self._collector is None else self._collector.state_dict()
        settings = self._hyperparameters.refresh_settings(self)
        rule_class = self.select_rule(settings) if custom_rules.selects_rule(type(self)) else self.rule_class
        collector = create_collector(rule_class, self.policy, settings, self.n_envs, self.rng)
        collector.load_state_dict(state or {})
        if isinstance(collector, BatchCollector):
            self._rollout_buffer = self._rollout_buffer or BatchBuffer(self.policy, collector.batch)
            self._rollout_buffer.batch = collector.batch
        else:
            self._rollout_buffer = None
        self._apply_settings(collector)
        self._collector, self._collector_dependencies = collector, self._get_collector_dependencies()
        self._collector_state = None
        return collector

    def _apply_settings(self, collector: Collector) -> None:
        collector.apply_settings(self._hyperparameters.settings)
        if self._rollout_buffer is not None:
            self._rollout_buffer.gamma, self._rollout_buffer.gae_lambda = self.gamma, getattr(self, "gae_lambda", 1.0)

    def get_resumable_attributes(self) -> dict[str, Any]:
        """Return the attributes for a saved model or a copy. During ``on_step``, they describe the next step."""
        attributes = dict(vars(self))
        next_inputs = attributes.pop("_next_inputs", {})
        return attributes | next_inputs

    def __getstate__(self) -> dict[str, Any]:
        state = self._collector_state if self._collector is None else self._collector.state_dict()
        omitted = {"_collector": None, "_collector_dependencies": (), "_rollout_buffer": None}
        return {
            **self.get_resumable_attributes(),
            **omitted,
            "_collector_state": state,
            "_hyperparameters": copy(self._hyperparameters),
        }

    # Environments and seeds

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_vec_env(env), verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        policy_setup.check_feature_bounds(self.policy, unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None)
        super().set_env(env, force_reset)

    def set_random_seed(self, seed: int | None = None) -> None:
        with GLOBAL_GENERATOR_LOCK:
            super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators(seed)

    def _reseed_unseeded_generators(self) -> None:
        """Seed a loaded model that has no seed as a new one, from NumPy's global generator.

        If training resumes in mid-episode, its generator keeps the saved state.
        """
        training_rng = self.rng
        self._seed_generators(np.random.randint(2**31))
        if self._last_obs is not None and self.env is not None:
            self.rng = training_rng

    def _seed_generators(self, seed: int) -> None:
        self.rng, self.policy.rng = np.random.default_rng(seed).spawn(2)

    @property
    def actor(self) -> th.nn.Module:
        """``policy.actor``, as in SB3's off-policy algorithms."""
        return self.policy.actor

    # Saving and loading

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"] if self.policy.uses_optimizer else ["policy"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *model_file.DERIVED_ATTRIBUTES]

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write everything that is needed to resume training. An existing file is replaced atomically."""
        model_file.save_model(self, path, exclude, include)

    @classmethod
    def load(
        cls,
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model, as SB3 does. With ``force_reset=False``, training resumes exactly where it stopped.

        Keyword arguments replace the saved ones, and are validated as the constructor's are.
        """
        sb3_load = partial(super().load, env=env, print_system_info=print_system_info, force_reset=force_reset)
        return model_file.load_model(cls, sb3_load, path, device, custom_objects, kwargs)
