"""The interface of a recorded forward pass and its derivatives."""

from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.jit import Matrix, Record, Vector, kernel


class Tape(Record):
    """Records an approximator's forward pass on a batch of inputs, and computes its derivatives.

    It is reusable. The derivatives read the current weights, so compute them before the weights are updated.
    """

    #: The output buffer, of shape (capacity, output size). The latest batch is its first ``count`` rows.
    outputs: Matrix
    count: int
    input_size: int
    #: The number of trainable weights.
    size: int

    def run(self, x: Matrix) -> Matrix:
        """Return f(x), of shape (n, output size), as a view that the next call overwrites."""
        self.forward(x)
        return self.outputs[: len(x)]

    @kernel
    def forward(self, x: Matrix) -> None:
        """Evaluate f on ``x``, of shape (n, ``input_size``), and write the result to ``outputs``."""
        raise NotImplementedError

    @kernel
    def pullback(self, c: Matrix, out: GradientBuffer) -> None:
        """Add cᵀ ∂f/∂θ to ``out.data``: summed over the batch if that has one row, otherwise one row per sample."""
        raise NotImplementedError

    @kernel
    def pushforward(self, w: Vector) -> Matrix:
        """Return (∂f/∂θ) w, of shape (n, output size), for ``w`` of shape (size,)."""
        raise NotImplementedError

    @kernel
    def compute_input_gradient(self, c: Matrix) -> Matrix:
        """Return cᵀ ∂f/∂x, of shape (n, ``input_size``), for ``c`` of shape (n, output size)."""
        raise TypeError("The input gradient requires dense features, got sparse feature indices")

    def start_forward(self, x: Matrix) -> None:
        """Validate the shape of ``x``, and set ``count``. The kernels rely on these checks instead of bounds checks."""
        if len(x) > len(self.outputs) or x.shape[1] != self.input_size:
            raise ValueError("Expected x of shape (n, input_size), with n at most the tape's capacity")
        self.count = len(x)

    def check_cotangent(self, c: Matrix) -> None:
        if c.shape != (self.count, self.outputs.shape[1]):
            raise ValueError("Expected c of shape (count, output size), to match the latest forward pass")

    def check_buffer(self, out: GradientBuffer) -> None:
        if out.data.shape[1] != self.size or (len(out.data) != 1 and len(out.data) != self.count):
            raise ValueError("Expected a buffer with one column per weight of this network, and 1 or count rows")

    def check_direction(self, w: Vector) -> None:
        if len(w) != self.size:
            raise ValueError("Expected w with one entry per trainable weight")
