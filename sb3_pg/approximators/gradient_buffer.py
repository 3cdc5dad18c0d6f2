"""Parameter-sized vectors, such as gradients and traces.

A sparse vector is a dense array with a list of its active entries. All other entries are zero. The loops use unsigned
indices, so that Numba omits the check for negative indices and can vectorise them.
"""

from typing import Any

import numpy as np

from sb3_pg.jit import BoolMatrix, Floats, IndexMatrix, Indices, Matrix, Record, Vector, aligned_zeros, kernel

#: An entry of a sparse trace below this is set to 0, which bounds the number of active entries.
_SPARSE_THRESHOLD = 1e-7
#: Smaller values are flushed to 0, because arithmetic on subnormal floats is about 100 times slower.
FLUSH_TO_ZERO_THRESHOLD = 1e-30
#: A row's factor is multiplied into its data when it leaves (1 / _FACTOR_RANGE, _FACTOR_RANGE).
_FACTOR_RANGE = 1e6


class GradientBuffer(Record):
    """Holds ``rows`` vectors of length ``size``. Vector i is ``factors[i] * data[i]``, so a dense decay is O(1)."""

    data: Matrix
    factors: Floats
    sparse: bool
    #: Row i's active entries are ``active_indices[i, : active_counts[i]]``. They are True in ``active_mask[i]``.
    active_counts: Indices
    active_indices: IndexMatrix
    active_mask: BoolMatrix
    checks_bounds = False

    def __init__(self, rows: int, size: int, dtype: Any, sparse: bool = False):
        index_shape = (rows, size if sparse else 0)
        super().__init__(
            dtype,
            data=aligned_zeros((rows, size), dtype),
            factors=np.ones(rows),
            sparse=sparse,
            active_counts=np.zeros(rows, np.int64),
            active_indices=np.empty(index_shape, np.int64),
            active_mask=np.zeros(index_shape, bool),
        )

    def dense(self) -> np.ndarray:
        """Return the vectors as a new float64 array of shape (rows, size)."""
        return self.factors[:, None] * self.data

    def mark_nonzero(self, row: Any, index: Any) -> None:
        """Mark entry ``index`` of the sparse vector ``row`` as active."""
        if not self.active_mask[row, index]:
            self.active_mask[row, index] = True
            self.active_indices[row, self.active_counts[row]] = index
            self.active_counts[row] += 1

    def add_entry(self, row: int, index: int, value: float) -> None:
        """Add ``value`` to ``data[row, index]``."""
        self.data[np.uint64(row), np.uint64(index)] += value
        if self.sparse:
            self.mark_nonzero(np.uint64(row), np.uint64(index))

    @kernel
    def clear(self) -> None:
        """Set every vector to zero."""
        data, active_indices, active_mask = self.data, self.active_indices, self.active_mask
        for row in range(len(data)):
            if self.sparse:
                for k in range(self.active_counts[row]):
                    j = np.uint64(active_indices[row, k])
                    data[row, j], active_mask[row, j] = 0, False
                self.active_counts[row] = 0
            else:
                for k in range(data.shape[1]):
                    data[row, k] = 0

    @kernel
    def assign_vector(self, vector: Vector) -> None:
        """Set the first vector to the dense ``vector``, of shape (size,)."""
        if len(self.data) == 0 or len(vector) != self.data.shape[1]:
            raise ValueError("Expected vector with one entry per weight, and a buffer with at least one row")
        data = self.data
        for k in range(len(vector)):
            data[0, k] = vector[k]
        self.factors[0] = 1
        for k in range(len(vector) if self.sparse else 0):
            if vector[k] != 0:
                self.mark_nonzero(np.uint64(0), np.uint64(k))

    @kernel
    def decay(self, rate: float) -> None:
        """Multiply every vector by ``rate``."""
        data, active_indices, active_mask, float_type = (
            self.data,
            self.active_indices,
            self.active_mask,
            self.data.dtype.type,
        )
        for row in range(len(data)):
            factor = self.factors[row] * rate
            needs_rescale = not 1 / _FACTOR_RANGE < abs(factor) < _FACTOR_RANGE
            self.factors[row] = 1.0 if needs_rescale else factor
            gain = float_type(factor if needs_rescale else 1.0)
            if self.sparse:
                threshold, retained_count = float_type(_SPARSE_THRESHOLD / abs(factor) if factor else np.inf), 0
                for k in range(self.active_counts[row]):
                    j = np.uint64(active_indices[row, k])
                    is_negligible = abs(data[row, j]) < threshold or factor == 0
                    data[row, j], active_mask[row, j] = (
                        float_type(0) if is_negligible else gain * data[row, j],
                        not is_negligible,
                    )
                    active_indices[row, np.uint64(retained_count)] = j
                    retained_count += not is_negligible
                self.active_counts[row] = retained_count
            elif needs_rescale:
                for k in range(data.shape[1]):
                    value = gain * data[row, k]
                    data[row, k] = (
                        float_type(0) if (abs(value) < float_type(FLUSH_TO_ZERO_THRESHOLD)) | (factor == 0) else value
                    )

    @kernel
    def add_to(self, total: GradientBuffer, weights: Floats, scale: float) -> None:
        """Add ``scale`` × Σᵢ weightsᵢ vectorᵢ to ``total``, which has one row. ``weights`` has shape (rows,)."""
        data, total_data = self.data, total.data
        if len(weights) != len(data) or total_data.shape != (1, data.shape[1]) or (total.sparse and not self.sparse):
            raise ValueError("Expected weights with one entry per environment, and a learner of the trace's size")
        for row in range(len(data)):
            weight = data.dtype.type(scale * weights[row] * self.factors[row] / total.factors[0])
            if self.sparse:
                for k in range(self.active_counts[row]):
                    j = np.uint64(self.active_indices[row, k])
                    total_data[0, j] += weight * data[row, j]
                    if total.sparse:
                        total.mark_nonzero(np.uint64(0), j)
            else:
                for k in range(data.shape[1]):
                    total_data[0, k] += weight * data[row, k]

    @kernel
    def dot(self, vector: Vector) -> Floats:
        """Return the inner product of each row with the dense ``vector``, as an array of shape (rows,)."""
        data, result = self.data, np.empty(len(self.data))
        if len(vector) != data.shape[1]:
            raise ValueError("Expected vector with one entry per weight")
        for row in range(len(data)):
            total = 0.0
            if self.sparse:
                for k in range(self.active_counts[row]):
                    j = np.uint64(self.active_indices[row, k])
                    total += data[row, j] * vector[j]
            else:
                for k in range(data.shape[1]):
                    total += data[row, k] * vector[k]
            result[row] = self.factors[row] * total
        return result

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {"data": self.data, "factors": self.factors}
        if self.sparse and len(self.data):  # The indices' order determines the rounding of sums.
            size = self.data.shape[1]
            state["live"] = np.concatenate(
                [row * size + self.active_indices[row, :n] for row, n in enumerate(self.active_counts)]
            )
        return state

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        if "data" not in state or state["data"].shape != self.data.shape:
            return
        self.data[:], self.factors[:] = state["data"], state["factors"]
        if self.sparse:
            saved_indices = state.get("live", np.zeros(0, np.int64))
            if not ((saved_indices >= 0) & (saved_indices < self.data.size)).all():
                raise ValueError(
                    f"Expected a saved trace's indices in [0, {self.data.size}), "
                    f"got {saved_indices.min()} to {saved_indices.max()}"
                )
            saved_indices = saved_indices[np.sort(np.unique(saved_indices, return_index=True)[1])]
            self.active_mask.put(saved_indices, True)
            missing_indices = np.flatnonzero((self.data != 0) & ~self.active_mask)
            self.active_mask.put(missing_indices, True)
            rows, column_indices = np.divmod(np.concatenate([saved_indices, missing_indices]), self.data.shape[1])
            for row in range(len(self.data)):
                row_indices = column_indices[rows == row]
                self.active_counts[row], self.active_indices[row, : len(row_indices)] = len(row_indices), row_indices
