"""The exact return, values, gradient and Fisher matrix of a policy on a finite MDP."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components, dijkstra
from stable_baselines3.common.policies import BasePolicy

from sb3_pg.analysis.exact.problem import (
    EnvLike,
    ExactProblem,
    NoExactSolution,
    Solution,
    compute_flat_gradient,
    enable_policy_gradients,
    make_problem,
)
from sb3_pg.envs.reference.finite_mdp import MAX_TRANSITIONS, FiniteMDPEnv
from sb3_pg.envs.reference.toy_text import get_missing_tables_reason
from sb3_pg.limits import check_bytes


@dataclass(frozen=True)
class MDPSolution(Solution):
    """
    A policy's exact quantities on an MDP of S states and A actions, in addition to J and ∇J.

    :param probabilities: π(a|s), of shape (S, A).
    :param occupancy: Σₜ γᵗ P(Sₜ = s), of shape (S,); for the average reward, the stationary distribution.
    :param values: v(s), of shape (S,). With a horizon it is the value at the first step; for the average reward,
        the differential value, whose mean under the stationary distribution is 0.
    :param q_values: Q(s, a), of shape (S, A), defined like ``values``.
    """

    probabilities: np.ndarray
    occupancy: np.ndarray
    values: np.ndarray
    q_values: np.ndarray

    @property
    def state_distribution(self) -> np.ndarray:
        """The occupancy, normalized to sum to 1."""
        return self.occupancy / self.occupancy.sum()


class _MdpArrays(NamedTuple):
    """The arrays that define a finite MDP."""

    #: P(s', not terminated | s, a), of shape (S, A, S). A row sums to 1 minus the termination probability.
    transitions: np.ndarray
    rewards: np.ndarray
    start_distribution: np.ndarray
    observations: np.ndarray


def _read_mdp_arrays(problem: ExactProblem) -> _MdpArrays:
    env = problem.env
    if hasattr(env, "action_masks"):
        raise NoExactSolution("The exact solver does not support action masks")
    if isinstance(env, FiniteMDPEnv):
        transitions = env.transitions * (1 - env.termination)
        mdp = _MdpArrays(transitions, env.rewards, env.start_distribution, env.observations)
    else:
        mdp = _read_toy_text_arrays(env)
    if problem.average_reward and not np.allclose(mdp.transitions.sum(-1), 1, rtol=0, atol=1e-9):
        raise NoExactSolution("average_reward=True requires a continuing task, but env can terminate")
    return mdp


def _read_toy_text_arrays(env: Any) -> _MdpArrays:
    """Convert Gymnasium's ``P[s][a] = [(probability, next state, reward, terminated), ...]`` to arrays."""
    if reason := get_missing_tables_reason(env):
        raise NoExactSolution(f"Expected a FiniteMDPEnv or a toy-text environment, but {reason}")
    n_states, n_actions = int(env.observation_space.n), int(env.action_space.n)
    if n_states**2 * n_actions > MAX_TRANSITIONS:
        raise NoExactSolution(f"{n_states:,} states need over {MAX_TRANSITIONS:,} transition probabilities")
    transitions, rewards = np.zeros((n_states, n_actions, n_states)), np.zeros((n_states, n_actions))
    for state, action in np.ndindex(n_states, n_actions):
        for probability, next_state, reward, terminated in env.P[state][action]:
            rewards[state, action] += probability * reward
            transitions[state, action, next_state] += 0.0 if terminated else probability
    return _MdpArrays(transitions, rewards, np.asarray(env.initial_state_distrib, np.float64), np.arange(n_states))


def _compute_log_probabilities(policy: Any, mdp: _MdpArrays) -> th.Tensor:
    """Return ln π(a|s), of shape (S, A), renormalized in float64 because float32 rows do not sum exactly to 1."""
    logits = policy.get_distribution(policy.obs_to_tensor(mdp.observations)[0]).distribution.logits
    return logits.double().cpu().log_softmax(-1)


def _check_termination(transition_matrix: np.ndarray) -> None:
    """Raise ``NoExactSolution`` unless every state can reach a row of ``transition_matrix`` that sums to under 1."""
    terminating_states = np.flatnonzero(transition_matrix.sum(1) < 1 - 1e-12)
    if (
        not len(terminating_states)
        or np.isinf(dijkstra(transition_matrix.T > 0, indices=terminating_states, min_only=True)).any()
    ):
        raise NoExactSolution(
            "From some state the episode never terminates: pass gamma < 1, a horizon or average_reward=True"
        )


def _check_unichain(transition_matrix: np.ndarray) -> None:
    """Raise ``NoExactSolution`` if the Markov chain has more than one closed communicating class."""
    class_count, labels = connected_components(transition_matrix > 0, connection="strong")
    source, target = labels[np.argwhere(transition_matrix > 0)].T
    if class_count - len(set(source[source != target])) > 1:
        raise NoExactSolution(
            "The states form several closed classes, so the average reward depends on the initial state"
        )


def _evaluate_policy(problem: ExactProblem, mdp: _MdpArrays, probabilities: th.Tensor) -> tuple[th.Tensor, ...]:
    """Return J, the occupancy and Q. J uses only the occupancy, so ∇J is independent of the policy gradient theorem."""
    transitions, rewards, start_distribution = (th.tensor(table) for table in mdp[:3])
    transition_matrix = problem.gamma * th.einsum("sa,sat->st", probabilities, transitions)
    reward = (probabilities * rewards).sum(1)
    identity = th.eye(len(start_distribution), dtype=th.float64)
    if problem.average_reward:
        _check_unichain(transition_matrix.detach().numpy())
        occupancy = th.linalg.solve((identity - transition_matrix + 1).T, th.ones_like(start_distribution))
        rewards = rewards - occupancy @ reward
        next_values = th.linalg.solve(identity - transition_matrix + occupancy, reward - occupancy @ reward)
    elif problem.horizon == math.inf:
        _check_termination(transition_matrix.detach().numpy())
        occupancy = th.linalg.solve((identity - transition_matrix).T, start_distribution)
        next_values = th.linalg.solve(identity - transition_matrix, reward)
    else:
        occupancy, next_values = start_distribution, th.zeros_like(start_distribution)
        for _ in range(int(problem.horizon) - 1):
            occupancy = start_distribution + occupancy @ transition_matrix
            next_values = (reward + transition_matrix @ next_values).detach()
    return occupancy @ reward, occupancy, rewards + problem.gamma * transitions @ next_values


def solve_mdp(
    policy: BasePolicy, env: EnvLike, gamma: float = 1.0, horizon: float | None = None, average_reward: bool = False
) -> MDPSolution:
    """
    Evaluate a softmax policy exactly. The gradient is the derivative of J by autograd.

    :param policy: ``model.policy``, linear or not.
    :param env: A ``FiniteMDPEnv`` or a Gymnasium toy-text environment with a table ``P``, or the id of one.
    :param gamma: The discount factor.
    :param horizon: The number of steps in the return, or ``math.inf``. By default the environment's time limit.
    :param average_reward: Make J the long-run reward per step, on a continuing task.
    """
    problem = make_problem(env, gamma, horizon, average_reward)
    mdp = _read_mdp_arrays(problem)
    with enable_policy_gradients(policy, problem.env) as theta:
        probabilities = _compute_log_probabilities(policy, mdp).exp()
        expected_return, occupancy, q_values = _evaluate_policy(problem, mdp, probabilities)
        arrays = (probabilities, occupancy, (probabilities * q_values).sum(1), q_values)
        return MDPSolution(
            expected_return.item(),
            compute_flat_gradient(expected_return, theta),
            *(array.detach().numpy() for array in arrays),
        )


def fisher_matrix(
    policy: BasePolicy, env: EnvLike, gamma: float = 1.0, horizon: float | None = None, average_reward: bool = False
) -> np.ndarray:
    """
    Compute F = Σₛ occupancy(s) Σₐ π(a|s) ψψᵀ, with ψ = ∇ln π(a|s). It weights states as the gradient does, so F⁺g is
    the natural gradient. The arguments are those of :func:`solve_mdp`.
    """
    problem = make_problem(env, gamma, horizon, average_reward)
    mdp = _read_mdp_arrays(problem)
    with enable_policy_gradients(policy, problem.env) as theta:
        parameter_count = sum(parameter.numel() for parameter in theta)
        check_bytes(
            8 * parameter_count * max(parameter_count, mdp.rewards.size), "The Fisher matrix", "Use a smaller actor."
        )
        log_probabilities = _compute_log_probabilities(policy, mdp)
        scores = np.array([compute_flat_gradient(entry, theta) for entry in log_probabilities.flatten()])
    probabilities = log_probabilities.detach().exp()
    _, occupancy, _ = _evaluate_policy(problem, mdp, probabilities)
    return scores.T @ ((occupancy[:, None] * probabilities).reshape(-1, 1).numpy() * scores)


def optimal_return(
    env: EnvLike, gamma: float = 1.0, horizon: float | None = None, average_reward: bool = False
) -> float:
    """
    Compute the maximum J on a finite MDP, for a policy that observes the state and, with a horizon, the timestep.
    The arguments are those of :func:`solve_mdp`.
    """
    problem = make_problem(env, gamma, horizon, average_reward)
    transitions, rewards, start_distribution, _ = _read_mdp_arrays(problem)
    if problem.horizon < math.inf:
        values = np.zeros(len(start_distribution))
        for _ in range(int(problem.horizon)):
            values = (rewards + gamma * transitions @ values).max(1)
        return float(start_distribution @ values)

    # A linear program over the occupancy of (s, a): each state's outflow equals its initial probability plus inflow.
    flow_matrix = (np.eye(len(start_distribution))[:, None] - gamma * transitions).reshape(rewards.size, -1).T
    if average_reward:
        _check_unichain(transitions.mean(1))
        flow_matrix = np.vstack([flow_matrix, np.ones(rewards.size)])
        start_distribution = np.append(np.zeros(len(start_distribution)), 1)
    result = linprog(-rewards.ravel(), A_eq=flow_matrix, b_eq=start_distribution)
    if not result.success:
        raise NoExactSolution("The optimal return is not finite: pass gamma < 1, a horizon or average_reward=True")
    return -float(result.fun)
