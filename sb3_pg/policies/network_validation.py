"""Validation of a network's output shape and dtype, by running it on zeros."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn

from sb3_pg.generators import GLOBAL_GENERATOR_LOCK
from sb3_pg.policies.encoders import Encoder
from sb3_pg.policies.networks import find_extractor_layer

_MAKE_LAYERS_ADVICE = (
    "make_layers(inputs, hidden, outputs) must return layers that map `inputs` columns to `outputs` columns."
)


def check_network(
    name: str, network: nn.Module, encoder: Encoder, extra_input_count: int, output_count: int, dtype: th.dtype
) -> None:
    """Raise ``ValueError`` unless ``network`` maps n encoded rows to a ``dtype`` tensor of shape (n, output_count).

    :param name: The name of the network, for error messages.
    :param extra_input_count: The number of input columns that follow the encoder's output.
    """
    device, extractor_layer = next(network.parameters()).device, find_extractor_layer(network)
    with _suppress_side_effects(network):
        for row_count in (1, 2):  # One row detects an unintended squeeze, and two detect a reduction over rows.
            if encoder.features is not None and encoder.features.sparse:
                x = th.zeros(row_count, encoder.active_count, dtype=th.int64, device=device)
            else:
                x = th.zeros(row_count, encoder.size + extra_input_count, dtype=dtype, device=device)
            if extractor_layer is not None:
                label = f"{name}'s features extractor, {type(extractor_layer.extractor).__name__},"
                advice = "Its features_dim must be the width of its output."
                _check_output(
                    label, extractor_layer, x[:, : encoder.size], extractor_layer.extractor.features_dim, dtype, advice
                )
            _check_output(name, network, x, output_count, dtype, _MAKE_LAYERS_ADVICE)


def _check_output(name: str, module: nn.Module, x: th.Tensor, output_count: int, dtype: th.dtype, advice: str) -> None:
    try:
        y = module(x)
    except Exception as error:  # User-defined layers may raise any exception.
        raise ValueError(f"The {name} fails on an input of shape {tuple(x.shape)}: {error}. {advice}") from error
    if not isinstance(y, th.Tensor):
        raise ValueError(f"The {name} gives a {type(y).__name__}, but must give one tensor")
    if y.shape != (len(x), output_count):
        raise ValueError(f"The {name} gives shape {tuple(y.shape)}, but must give {(len(x), output_count)}. {advice}")
    if y.dtype != dtype:
        raise ValueError(f"The {name} gives {y.dtype}, but the policy's dtype is {dtype}")


@contextmanager
def _suppress_side_effects(network: nn.Module) -> Iterator[None]:
    """Run the body in eval mode, which freezes batch norm statistics, and then restore torch's generator."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with th.no_grad(), GLOBAL_GENERATOR_LOCK, th.random.fork_rng(devices=[]):
            yield
    finally:
        for module, training in modes:
            module.training = training
