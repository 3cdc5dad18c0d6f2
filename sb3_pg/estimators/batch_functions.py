"""The policy and the value function over the rows of a closed batch. They process it in chunks."""

import numpy as np

from sb3_pg.approximators import GradientBuffer
from sb3_pg.approximators.gradients import Gradient
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.batch import Batch, ObservationTable
from sb3_pg.features.encoding import Encoding
from sb3_pg.jit import Floats, Indices, Matrix, Record, Table, copy, function, kernel, mark_allocating
from sb3_pg.optimizers.learner import Learner

#: A chunk has at most this many rows, and at most this many bytes of features.
_CHUNK_ROWS, _CHUNK_BYTES = 1024, 2**24


class BatchEncoder(Record):
    """Encodes the observations of one chunk of a batch into ``x``, of shape (chunk size, features)."""

    batch: Batch
    encoding: Encoding
    observation: Table
    x: Matrix

    def __init__(self, batch: Batch, encoding: Encoding):
        chunk_size = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // (4 * encoding.size)))
        observation, x = np.empty((1, encoding.input_size)), np.empty((chunk_size, encoding.size), encoding.dtype)
        super().__init__(encoding.dtype, batch=batch, encoding=encoding, observation=observation, x=x)

    def encode_rows(self, order: Indices, start: int, stop: int) -> None:
        """Encode rows ``start`` to ``stop``, or rows ``order[start:stop]`` if ``order`` is not empty."""
        self.encode_table_rows(self.batch.observations, order, start, stop)

    @kernel
    def encode_table_rows(self, table: ObservationTable, order: Indices, start: int, stop: int) -> None:
        """Apply ``encode_rows`` to ``table``, which holds the batch's observations or next observations."""
        for k in range(stop - start):
            table.read_row(order[start + k] if len(order) else start + k, self.observation[0])
            self.encoding.encode(self.observation, self.x[k : k + 1])


class BatchGradient(Record):
    """One gradient for each selected row of a batch, with the interface that ``Learner`` expects of a ``Gradient``.

    A learner sums it over the rows and averages it over the batch's episodes. It is computed when it is used.
    """

    batch: Batch
    encoder: BatchEncoder
    gradient: Gradient
    #: The selected rows.
    start: int
    stop: int
    #: An empty ``order`` argument, which selects the rows in storage order.
    empty_row_order: Indices

    def check_rows(self, start: int, stop: int) -> None:
        """Raise ``ValueError`` unless rows ``start`` to ``stop`` are in the batch."""
        if not 0 <= start <= stop <= self.batch.count:
            raise ValueError("Expected rows with 0 <= start <= stop <= batch.count")

    def evaluate_chunk(self, start: int, stop: int, weights: Floats) -> None:
        """Evaluate ``gradient`` at rows ``start`` to ``stop``, which will be multiplied by ``weights``."""
        raise NotImplementedError

    @kernel
    def add_to(self, total: GradientBuffer, weights: Floats, scale: float) -> None:
        """Add scale × Σ weight × gradient over the selected rows to ``total``."""
        if len(weights) != self.stop - self.start:
            raise ValueError("Expected one weight for each selected row of the batch")
        for start in range(self.start, self.stop, len(self.encoder.x)):
            stop = min(start + len(self.encoder.x), self.stop)
            chunk_weights = weights[start - self.start : stop - self.start]
            self.evaluate_chunk(start, stop, chunk_weights)
            self.gradient.add_to(total, chunk_weights, scale)

    def get_sample_count(self) -> int:
        return self.batch.episodes

    def get_unit_weights(self) -> Floats:
        return np.ones(self.stop - self.start)

    def formed(self, otherwise: GradientBuffer) -> GradientBuffer:
        return otherwise


class BatchPolicy(BatchGradient):
    """The policy π at the states of a batch, with its current weights."""

    distribution: Distribution
    #: ln π(A|S) of the latest chunk.
    log_probs: Floats
    restraint: float
    selects_entropy: bool

    def select_scores(self, start: int, stop: int, restraint: float = 0.0) -> BatchPolicy:
        """Return ψ = ∇ln π(A|S) of rows ``start`` to ``stop``. It is valid until the next selection.

        :param restraint: The weight of the term that ``Distribution.add_restraint_gradient`` adds.
        """
        self.check_rows(start, stop)
        self.start, self.stop, self.restraint, self.selects_entropy = start, stop, restraint, False
        return self

    def select_entropy_gradients(self, start: int, stop: int) -> BatchPolicy:
        """Return the gradient of the entropy at rows ``start`` to ``stop``. It is valid until the next selection."""
        self.check_rows(start, stop)
        self.start, self.stop, self.selects_entropy = start, stop, True
        return self

    @kernel
    def compute_log_probs(self) -> Floats:
        """Return ln π(A|S) of every row, of shape (batch.count,)."""
        result, chunk_size = np.empty(self.batch.count), len(self.log_probs)
        for start in range(0, len(result), chunk_size):
            stop = min(start + chunk_size, len(result))
            self.run_actor(start, stop)
            copy(self.log_probs[: stop - start], result[start:stop])
        return result

    def run_actor(self, start: int, stop: int) -> Matrix:
        """Compute the scores and log-probabilities of one chunk, and return the actor's output."""
        batch = self.batch
        self.encoder.encode_rows(self.empty_row_order, start, stop)
        y = self.gradient.tape.run(self.encoder.x[: stop - start])
        if batch.masks.shape[1]:
            self.distribution.apply_mask(y, batch.masks[start:stop])
        self.distribution.write_score(y, batch.actions[start:stop], self.gradient.c, self.log_probs)
        return y

    def evaluate_chunk(self, start: int, stop: int, weights: Floats) -> None:
        y = self.run_actor(start, stop)
        if self.selects_entropy:
            self.distribution.write_entropy_gradient(y, self.gradient.c)
        elif self.restraint:
            self.distribution.add_restraint_gradient(
                y, self.batch.actions[start:stop], self.restraint, weights, self.gradient.c
            )


class BatchValue(BatchGradient):
    """The value function v at the states of a batch, with its current weights, in the unit of the critic's output."""

    generator: RandomGenerator

    def select_gradients(self, start: int, stop: int) -> BatchValue:
        """Return ∇v(S) of rows ``start`` to ``stop``. It is valid until the next selection."""
        self.check_rows(start, stop)
        self.start, self.stop = start, stop
        return self

    @kernel
    def compute_values(self, start: int, stop: int) -> Floats:
        """Return v(S) of rows ``start`` to ``stop``."""
        self.check_rows(start, stop)
        result = np.empty(stop - start)
        for chunk_start in range(start, stop, len(self.encoder.x)):
            chunk_stop = min(chunk_start + len(self.encoder.x), stop)
            self.run_critic(
                self.empty_row_order, chunk_start, chunk_stop, result[chunk_start - start : chunk_stop - start]
            )
        return result

    @kernel
    def compute_td_errors(self, gamma: float, unit: float, values: Floats) -> Floats:
        """Return δ = R / ``unit`` + γ v(S') − v(S) of every row, and write v(S) to ``values``.

        v(S') is evaluated only where a segment ends without a termination. Elsewhere S' is the next row's state.
        """
        batch, chunk_size = self.batch, len(self.encoder.x)
        if len(values) != batch.count or not (batch.closed and batch.bootstraps):
            raise ValueError("Expected one value for each row of a closed batch that stores next observations")
        delta, truncated_rows, truncated_count = np.empty(batch.count), np.empty(batch.count, np.int64), 0
        for row in range(batch.count):
            delta[row], truncated_rows[truncated_count] = batch.rewards[row] / unit, row
            truncated_count += batch.ends[row] and not batch.terminated[row]
        for start in range(0, truncated_count, chunk_size):
            count = min(chunk_size, truncated_count - start)
            self.encoder.encode_table_rows(batch.next_observations, truncated_rows, start, start + count)
            self.gradient.evaluate(self.encoder.x[:count], values[:count])
            for k in range(count):
                delta[truncated_rows[start + k]] += gamma * values[k]
        copy(self.compute_values(0, batch.count), values)
        for row in range(batch.count):
            delta[row] += (0.0 if batch.ends[row] else gamma * values[row + 1]) - values[row]
        return delta

    def add_evaluated_gradients(self, critic: Learner, weights: Floats, scale: float) -> None:
        """Add scale × Σ weight × ∇v(S) over all rows to the critic's direction, right after ``compute_td_errors``.

        If the batch is one chunk, the tape still holds its forward pass.
        """
        if self.batch.count <= len(self.encoder.x):
            critic.add_sum(self.gradient, weights, scale)
        else:
            critic.add_sum(self.select_gradients(0, self.batch.count), weights, scale)

    def run_critic(self, order: Indices, start: int, stop: int, values: Floats) -> None:
        """Write v(S) of one chunk to ``values``."""
        self.encoder.encode_rows(order, start, stop)
        self.gradient.evaluate(self.encoder.x[: stop - start], values)

    def evaluate_chunk(self, start: int, stop: int, weights: Floats) -> None:
        self.encoder.encode_rows(self.empty_row_order, start, stop)
        self.gradient.tape.run(self.encoder.x[: stop - start])

    @kernel
    def add_regression_gradient(
        self, critic: Learner, order: Indices, start: int, stop: int, scale: float, errors: Floats
    ) -> None:
        """Add scale × Σ δ ∇v(S) to the critic's direction, and write each δ to ``errors[start:stop]``.

        δ is ``batch.value_targets`` − ``batch.value_weights`` × v(S). One forward pass serves both δ and ∇v.
        """
        for chunk_start in range(start, stop, len(self.encoder.x)):
            chunk_stop = min(chunk_start + len(self.encoder.x), stop)
            self.run_critic(order, chunk_start, chunk_stop, errors[chunk_start:chunk_stop])
            _subtract_from_targets(
                order, chunk_start, chunk_stop, self.batch.value_targets, self.batch.value_weights, errors
            )
            critic.add_sum(self.gradient, errors[chunk_start:chunk_stop], scale)

    @kernel
    @mark_allocating
    def fit(self, critic: Learner, rate: float, minibatch_size: int) -> None:
        """Step the critic toward ``batch.value_targets``, in one pass over shuffled minibatches."""
        row_count = self.batch.count
        order, errors = self.generator.permutation(row_count), np.empty(row_count)
        for start in range(0, row_count, minibatch_size):
            stop = min(start + minibatch_size, row_count)
            self.add_regression_gradient(critic, order, start, stop, 1 / (stop - start), errors)
            critic.step(rate)


@function
def _subtract_from_targets(order: Indices, start: int, stop: int, targets: Floats, weights: Floats, v: Floats) -> None:
    """Replace ``v[start:stop]`` with target − weight × v of the corresponding rows."""
    for k in range(start, stop):
        row = order[k] if len(order) else k
        v[k] = targets[row] - weights[row] * v[k]
