"""The back end for arbitrary modules and for GPUs. The other back ends are tested against it."""

import threading
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.policies.approximators.base import ModuleApproximator

#: Forward mode's dual level and the back-end flags are process-wide.
_FORWARD_MODE_LOCK = threading.Lock()


class AutogradApproximator(ModuleApproximator):
    """Runs the module itself, always in eval mode. On a GPU, θ is copied to the host and back for each step."""

    name = "autograd"

    def __init__(self, module: nn.Module):
        super().__init__(module)
        self.device = self._storage.device
        self.on_host = self.device.type == "cpu"
        self._modules = list(module.modules())
        self._disables_cudnn = not self.on_host and any(
            isinstance(submodule, nn.RNNBase) for submodule in self._modules
        )
        #: Whether every layer implements a second derivative. The first failure sets it to False.
        self.has_second_derivative = True

    def run_module(self, x: th.Tensor) -> th.Tensor:
        """Run the module in eval mode, with autograd. cuDNN cannot differentiate a recurrent layer in that mode."""
        if any(module.training for module in self._modules):
            self.module.eval()
        with th.enable_grad(), th.backends.cudnn.flags(enabled=False) if self._disables_cudnn else nullcontext():
            return self.module(x)

    def get_weights(self) -> np.ndarray:
        if not self.on_host:
            th.from_numpy(self.flat).copy_(self._storage)
        return self.flat[: self.size]

    def commit_weights(self) -> None:
        if not self.on_host:
            # Writing through `data` does not invalidate the autograd graphs of other tapes.
            self._storage.data[: self.size].copy_(th.from_numpy(self.flat[: self.size]))

    def create_tape(self, capacity: int, weights: np.ndarray | None = None) -> Any:
        return _AutogradTape(self, weights)

    def to_tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.device)

    def split_vector(self, vector: np.ndarray) -> list[th.Tensor]:
        """Split ``vector``, of shape (size,), into views with the shapes of the parameters."""
        views = th.from_numpy(vector).split([parameter.numel() for parameter in self.parameters])
        return [view.view(parameter.shape) for view, parameter in zip(views, self.parameters, strict=True)]


def _to_numpy(tensor: th.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().cpu().numpy())


class _AutogradTape:
    """Implements the ``Tape`` interface with autograd. It is not a record, so its owner runs as Python."""

    native = False

    def __init__(self, approximator: AutogradApproximator, weights: np.ndarray | None):
        self.approximator, self.weights = approximator, weights
        self.outputs: np.ndarray = np.zeros((0, 0), approximator.dtype)

    def run(self, x: np.ndarray) -> np.ndarray:
        if self.weights is not None:
            self.outputs = self.approximator.evaluate_with_weights(self.weights[: self.approximator.size], x)
            self.count = len(x)
            return self.outputs
        self.x = self.approximator.to_tensor(x.copy())  # The caller overwrites `x` with its next inputs.
        self.transpose_graph: tuple[th.Tensor, tuple[th.Tensor, ...]] | None = None
        self.y = self.approximator.run_module(self.x)
        self.outputs, self.count = _to_numpy(self.y).copy(), len(x)
        return self.outputs

    def _compute_gradients(
        self, y: th.Tensor, cotangent: th.Tensor, create_graph: bool = False
    ) -> tuple[th.Tensor, ...]:
        return th.autograd.grad(
            y,
            self.approximator.parameters,
            cotangent,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )

    def pullback(self, c: np.ndarray, into: GradientBuffer) -> None:
        approximator, cotangent = self.approximator, self.approximator.to_tensor(c)
        if not self.y.requires_grad:
            return
        with th.enable_grad():
            for i, row in enumerate(into.data):
                if len(into.data) == 1:
                    gradients = self._compute_gradients(self.y, cotangent)
                else:
                    gradients = self._compute_gradients(
                        approximator.run_module(self.x[i : i + 1]), cotangent[i : i + 1]
                    )
                for view, gradient in zip(approximator.split_vector(row), gradients, strict=True):
                    view += gradient.cpu()

    def pushforward(self, w: np.ndarray) -> np.ndarray:
        if not self.y.requires_grad:
            return _to_numpy(th.zeros_like(self.y))
        if self.approximator.has_second_derivative:
            try:
                return self._compute_jvp_reverse_mode(w)
            except RuntimeError as error:
                if "not implemented" not in str(error):
                    raise
                self.approximator.has_second_derivative = False
        return self._compute_jvp_forward_mode(w)

    def _compute_jvp_forward_mode(self, w: np.ndarray) -> np.ndarray:
        """Compute J w in forward mode, which is slower and needs unfused kernels, but no second derivative."""
        approximator, backends = self.approximator, th.backends
        names = [name for name, parameter in approximator.module.named_parameters() if parameter.requires_grad]
        unfused_contexts = backends.mkldnn.flags(enabled=False, allow_tf32=None), backends.cudnn.flags(enabled=False)
        with (
            _FORWARD_MODE_LOCK,
            th.enable_grad(),
            forward_ad.dual_level(),
            sdpa_kernel(SDPBackend.MATH),
            unfused_contexts[0],
            unfused_contexts[1],
        ):
            duals = map(
                forward_ad.make_dual,
                approximator.parameters,
                (view.to(approximator.device) for view in approximator.split_vector(w)),
                strict=True,
            )
            y = th.func.functional_call(approximator.module, dict(zip(names, duals, strict=True)), (self.x,))
            return _to_numpy(forward_ad.unpack_dual(y)[1])

    def _compute_jvp_reverse_mode(self, w: np.ndarray) -> np.ndarray:
        """Compute J w as the pullback of the linear map u -> uᵀJ, whose graph is cached for later calls."""
        with th.enable_grad():
            if self.transpose_graph is None:
                u = th.zeros_like(self.y, requires_grad=True)
                self.transpose_graph = u, self._compute_gradients(self.y, u, create_graph=True)
            u, gradients = self.transpose_graph
            pairs = [
                (gradient, tangent.to(gradient.device))
                for gradient, tangent in zip(gradients, self.approximator.split_vector(w), strict=True)
                if gradient.requires_grad
            ]
            (result,) = th.autograd.grad(
                [gradient for gradient, _ in pairs], u, [tangent for _, tangent in pairs], retain_graph=True
            )
        return _to_numpy(result)

    def compute_input_gradient(self, c: np.ndarray) -> np.ndarray:
        with th.enable_grad():
            x = self.x.detach().requires_grad_()
            return _to_numpy(th.autograd.grad(self.approximator.run_module(x), x, self.approximator.to_tensor(c))[0])
