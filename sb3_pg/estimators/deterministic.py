"""μ(s) and Q(s, a), for the deterministic policy gradient."""

import numpy as np

from sb3_pg.approximators.gradients import Gradient
from sb3_pg.distributions.deterministic import Deterministic
from sb3_pg.jit import Floats, Matrix, Record, Table, copy, function, kernel


class DeterministicActor(Record):
    """A deterministic policy μ: the actor's output, clipped to the bounds. J denotes its Jacobian ∇θ μ(s)."""

    gradient: Gradient
    bounds: Deterministic

    @kernel
    def compute_actions(self, actor_x: Matrix) -> Table:
        """Run the actor on ``actor_x``, of shape (n, features), and return μ(s), of shape (n, action size)."""
        self.gradient.tape.run(actor_x)
        return self.get_actions()

    @kernel
    def get_actions(self) -> Table:
        """Return μ(s) of the latest forward pass, of shape (n, action size)."""
        tape = self.gradient.tape
        result = np.empty((tape.count, self.bounds.width))
        self.bounds.mode(tape.outputs[: tape.count], result)
        return result

    def apply_jacobian_transpose(self, w: np.ndarray) -> Matrix:
        """Return Jᵀw, of shape (n, action size), for a vector ``w`` of the size of θ."""
        return self.gradient.tape.pushforward(w)

    def compute_policy_gradient(self, action_gradient: Matrix, restraint: float = 0.0) -> Gradient:
        """Return J ∇ₐQ, the gradient of Q(s, μ(s)), without the components that point beyond an active bound.

        :param action_gradient: ∇ₐQ, of shape (n, action size).
        :param restraint: The weight of a quadratic penalty on the distance of an output beyond its bound.
        """
        tape = self.gradient.tape
        self.bounds.project_gradient(tape.outputs[: tape.count], action_gradient, restraint, self.gradient.c)
        return self.gradient


class ActionValue(Record):
    """An action-value function Q(s, a), whose network's input is the state's features followed by the action."""

    #: ∇Q at the inputs of the latest forward pass.
    gradient: Gradient
    inputs: Matrix

    @kernel
    def compute_values(self, x: Matrix, actions: Table) -> Floats:
        """Return Q(s, a), of shape (n,), for ``x`` of shape (n, features) and ``actions`` of shape (n, action size)."""
        _concatenate_columns(x, actions, self.inputs)
        return self.gradient.at(self.inputs)

    @kernel
    def compute_action_gradient(self, x: Matrix, actions: Table) -> Matrix:
        """Return ∇ₐQ(s, a), of the shape of ``actions``."""
        self.compute_values(x, actions)
        return _copy_last_columns(self.gradient.tape.compute_input_gradient(self.gradient.c), actions.shape[1])


@function
def _concatenate_columns(x: Matrix, actions: Table, inputs: Matrix) -> None:
    """Write the concatenation of each row of ``x`` and ``actions`` to ``inputs``."""
    for i in range(len(inputs)):
        copy(x[i], inputs[i][: x.shape[1]])
        copy(actions[i], inputs[i][x.shape[1] :])


@function
def _copy_last_columns(matrix: Matrix, count: int) -> Matrix:
    """Return a contiguous copy of the last ``count`` columns of ``matrix``."""
    result = np.empty((len(matrix), count), matrix.dtype)
    for i in range(len(matrix)):
        copy(matrix[i][matrix.shape[1] - count :], result[i])
    return result
