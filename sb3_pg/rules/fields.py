"""Declarations of a rule's fields. Each field is built once the sizes of the policy and the environment are known.

A ``network`` argument names one of the policy's networks: ``"actor"``, ``"critic"``, ``"twin"`` or ``"slope"``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_pg import checks
from sb3_pg.approximators.gradients import Gradient, Trace
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.batch_functions import BatchEncoder, BatchPolicy, BatchValue
from sb3_pg.estimators.deterministic import ActionValue, DeterministicActor
from sb3_pg.estimators.transition import Transition
from sb3_pg.estimators.update_scaling import UpdateScaling
from sb3_pg.limits import check_bytes
from sb3_pg.optimizers.intentional import IntentionalStepSize, TdErrorNormalizer
from sb3_pg.optimizers.learner import CoefficientLearner, Learner
from sb3_pg.optimizers.step_rules import RMS_PROP_EPSILON, STEP_RULES, RmsPropStep, StepRule
from sb3_pg.optimizers.target_weights import TargetWeights


@dataclass
class RuleBuildContext:
    """The objects that a collector provides for building the fields of a rule."""

    runtime: Any
    settings: Any
    config: Any
    n_envs: int
    generator: RandomGenerator
    #: Allocates an array of shape (n_envs,), whose entries are reset to the argument when their episodes end.
    allocate_episode_variable: Callable[[float], np.ndarray]
    #: The data argument of the rule's ``learn``. Exactly one of these two is set.
    step_transition: Transition | None = None
    batch: Batch | None = None
    #: The fields that have been built, by name.
    built_fields: dict[str, Any] = field(default_factory=dict)

    def create_step_rule(self, weights: np.ndarray, step_rule_class: type[StepRule] | None = None) -> Any:
        """Create a step rule for ``weights``. ``step_rule_class`` defaults to the one that the settings select."""
        if step_rule_class is None and self.settings.step_rule not in STEP_RULES:
            raise ValueError(f"This rule takes a step_rule of {list(STEP_RULES)}, not {self.settings.step_rule!r}")
        step_rule = (step_rule_class or STEP_RULES[self.settings.step_rule])(weights, self.settings.max_grad_norm)
        if isinstance(step_rule, RmsPropStep):
            step_rule.epsilon = getattr(self.settings, "rms_prop_eps", RMS_PROP_EPSILON)
        return step_rule

    def create_tape(self, network: str, row_count: int, target: str | None = None) -> Any:
        """Create a tape of ``network`` for ``row_count`` inputs. If set, the field ``target`` provides the weights."""
        return getattr(self.runtime, network).create_tape(
            row_count, None if target is None else self.built_fields[target].weights
        )

    def create_gradient(
        self, network: str, row_count: int, output_count: int = 1, target: str | None = None
    ) -> Gradient:
        """Create the gradient of the sum of the outputs of ``network``, on a new tape for ``row_count`` inputs."""
        valid_mask = self.step_transition.counted if self.step_transition else None
        return Gradient(
            self.create_tape(network, row_count, target),
            np.ones((row_count, output_count), self.runtime.dtype),
            valid_mask,
        )

    @property
    def transition(self) -> Transition:
        if self.step_transition is None:
            raise TypeError(
                "Only a rule that learns from transitions can have this field: expected a Rule or ReplayRule"
            )
        return self.step_transition


@dataclass(frozen=True)
class FieldSpec:
    """The declaration of a field that is built at run time.

    :param build: Returns the field's value, given the build context and the field's name.
    :param is_persistent: Whether the field is saved state, as opposed to an evaluator of a network.
    """

    build: Callable[[RuleBuildContext, str], Any]
    is_persistent: bool = True
    #: The network whose weights the field learns, if any.
    network: str | None = None


def learner(network: str, plain: bool = False, step_rule: type[StepRule] | None = None) -> Any:
    """Declare a ``Learner`` of the weights of ``network``.

    :param plain: Whether to use SGD regardless of the settings. Other step rules would distort a natural gradient.
    :param step_rule: The step rule class to use instead of the one that the settings select.
    """

    def build(context: RuleBuildContext, name: str) -> Learner:
        approximator = getattr(context.runtime, network)
        uses_sgd = plain or (network == "actor" and getattr(context.settings, "natural", False))
        host_rule = context.create_step_rule(approximator.get_weights(), StepRule if uses_sgd else step_rule)
        wrapped_rule = context.runtime.wrap_step_rule(host_rule, name, approximator, allows_optimizer=not uses_sgd)
        return Learner(name, approximator.get_weights(), wrapped_rule, approximator.sparse and not uses_sgd)

    return FieldSpec(build, network=network)


def coefficients(like: str) -> Any:
    """Declare a ``Learner`` of a zero-initialized vector with one entry per weight of the network ``like``."""

    def build(context: RuleBuildContext, name: str) -> Learner:
        approximator = getattr(context.runtime, like)
        weights = np.zeros(approximator.size, approximator.dtype)
        return CoefficientLearner(f"learner {name}", weights, context.create_step_rule(weights), approximator.sparse)

    return FieldSpec(build)


def trace(network: str, decays_by: str | None = None) -> Any:
    """Declare a ``Trace`` of the gradients of ``network``, which is ``"actor"`` or ``"critic"``.

    :param decays_by: The name of an option that multiplies the decay. If it is 0, the trace allocates no memory.
    """
    checks.choice("actor", "critic")("The network of a trace", network)

    def build(context: RuleBuildContext, name: str) -> Trace:
        approximator = getattr(context.runtime, network)
        is_stored = decays_by is None or getattr(context.settings, decays_by) > 0
        description = f"The {network}'s traces, {approximator.size:,} weights in each of {context.n_envs} environments,"
        advice = "Use fewer environments, or trace_lambda=0 with a step_rule other than 'intentional'."
        check_bytes(is_stored * context.n_envs * approximator.size * approximator.dtype.itemsize, description, advice)
        return Trace(
            approximator,
            context.allocate_episode_variable(0.0),
            context.transition.score if network == "actor" else context.transition.value_gradient,
            is_stored,
        )

    return FieldSpec(build)


def declare_intentional_step_size(network: str) -> Any:
    """Declare the ``IntentionalStepSize`` of the learner named ``network``, which must use ``IntentionalStep``."""

    def build(context: RuleBuildContext, name: str) -> IntentionalStepSize:
        approximator = getattr(context.runtime, network)
        return IntentionalStepSize(
            approximator.dtype,
            exp_avg_sq=context.built_fields[network].step_rule.state_vectors[0],
            gradient_buffer=approximator.create_gradient_buffer(context.n_envs),
        )

    return FieldSpec(build)


def declare_td_error_normalizer() -> Any:
    """Declare a ``TdErrorNormalizer``, which tracks the magnitude of the TD errors."""
    return FieldSpec(lambda context, name: TdErrorNormalizer(context.runtime.dtype))


def zeros(size: int) -> Any:
    """Declare ``Floats`` of shape (size,), initialized to zero, that persist across episodes."""
    return FieldSpec(lambda context, name: np.zeros(size))


def identity(like: str) -> Any:
    """Declare a ``Table`` initialized to the identity, with a row and a column per weight of the network ``like``."""

    def build(context: RuleBuildContext, name: str) -> np.ndarray:
        size = getattr(context.runtime, like).size
        check_bytes(8 * size**2, f"The {size:,} × {size:,} matrix {name}", f"Use a smaller {like}.")
        return np.eye(size)

    return FieldSpec(build)


def each_episode(start: float = 0.0) -> Any:
    """Declare ``Floats`` of shape (n_envs,), whose entries are reset to ``start`` when their episodes end."""
    return FieldSpec(lambda context, name: context.allocate_episode_variable(start))


def target_weights(network: str) -> Any:
    """Declare the ``TargetWeights`` of ``network``."""
    return FieldSpec(lambda context, name: TargetWeights(getattr(context.runtime, network)))


def declare_acting_actor() -> Any:
    """Declare a ``DeterministicActor`` that reuses the forward pass that selected the latest actions."""

    def build(context: RuleBuildContext, name: str) -> DeterministicActor:
        gradient = Gradient(
            context.transition.score.tape, np.empty_like(context.transition.score.c), context.transition.counted
        )
        return DeterministicActor(gradient.dtype, gradient=gradient, bounds=context.runtime.distribution)

    return FieldSpec(build, is_persistent=False)


def deterministic_actor(target: str | None = None) -> Any:
    """Declare a ``DeterministicActor`` with the actor's weights, or with those of the field ``target``."""

    def build(context: RuleBuildContext, name: str) -> DeterministicActor:
        bounds = context.runtime.distribution
        gradient = context.create_gradient("actor", len(context.transition.x), bounds.width, target)
        return DeterministicActor(gradient.dtype, gradient=gradient, bounds=bounds)

    return FieldSpec(build, is_persistent=False)


def action_value(network: str = "critic", target: str | None = None) -> Any:
    """Declare an ``ActionValue`` with the weights of ``network``, or with those of the field ``target``."""

    def build(context: RuleBuildContext, name: str) -> ActionValue:
        (row_count, feature_count), dtype = context.transition.x.shape, context.runtime.dtype
        inputs = np.empty((row_count, feature_count + context.transition.action.shape[1]), dtype)
        return ActionValue(dtype, gradient=context.create_gradient(network, row_count, target=target), inputs=inputs)

    return FieldSpec(build, is_persistent=False)


def declare_noise_direction_gradient(network: str) -> Any:
    """Declare the ``Gradient`` of (A − μ(S))·f(S), where ``network`` f has one output per action component."""

    def build(context: RuleBuildContext, name: str) -> Gradient:
        transition = context.transition
        return Gradient(context.create_tape(network, context.n_envs), transition.score.c, transition.counted)

    return FieldSpec(build, is_persistent=False)


def _create_batch_gradient_fields(context: RuleBuildContext, network: str, output_count: int) -> dict[str, Any]:
    if context.batch is None:
        raise TypeError("Only an EpisodeRule, a RolloutRule or a BatchRule can declare batch_policy() or batch_value()")
    runtime = context.runtime
    encoder = BatchEncoder(context.batch, runtime.encode_actor if network == "actor" else runtime.encode_critic)
    gradient = context.create_gradient(network, len(encoder.x), output_count)
    return {"batch": context.batch, "encoder": encoder, "gradient": gradient}


def batch_policy() -> Any:
    """Declare a ``BatchPolicy``: the policy at the states of the batch."""

    def build(context: RuleBuildContext, name: str) -> BatchPolicy:
        distribution = context.runtime.distribution
        fields = _create_batch_gradient_fields(context, "actor", distribution.outputs)
        log_probs = np.empty(len(fields["encoder"].x))
        return BatchPolicy(context.runtime.dtype, **fields, distribution=distribution, log_probs=log_probs)

    return FieldSpec(build, is_persistent=False)


def batch_value() -> Any:
    """Declare a ``BatchValue``: the value function at the states of the batch."""

    def build(context: RuleBuildContext, name: str) -> BatchValue:
        fields = _create_batch_gradient_fields(context, "critic", 1)
        return BatchValue(context.runtime.dtype, **fields, generator=context.generator)

    return FieldSpec(build, is_persistent=False)


def declare_update_scaling() -> Any:
    """Declare REINFORCE's ``UpdateScaling``."""
    return FieldSpec(
        lambda context, name: UpdateScaling(context.runtime.dtype, return_scale=context.runtime.return_scale)
    )


def declare_random_generator() -> Any:
    """Declare a reference to the model's ``RandomGenerator``."""
    return FieldSpec(lambda context, name: context.generator, is_persistent=False)


def declare_return_scale() -> Any:
    """Declare a reference to the policy's ``ReturnScale``, which is saved with the policy."""
    return FieldSpec(lambda context, name: context.runtime.return_scale, is_persistent=False)
