"""Generation of a Python module that computes a policy's actions with only NumPy."""

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_pg.envs.history_buffer import compute_history_value
from sb3_pg.envs.spaces import flatten_parts
from sb3_pg.inference.history import HistoryTransform, get_start_values
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.limits import check_count
from sb3_pg.policies.actions import ActionCodec, ActionPart, BoxActions
from sb3_pg.policies.approximators.layers import LogStd, SparseLinear, get_plain_layers
from sb3_pg.policies.features import FeatureMap
from sb3_pg.policies.mixed_actions import MixedActions, zip_action_parts
from sb3_pg.policies.observations import ObservationCodec, ObservationComponent

#: The maximum total size of the constants. Larger literals take Python many seconds and much memory to compile.
MAX_CONSTANT_COUNT = 1_000_000

_SIGMOID_EXPRESSION = "(0.5 + 0.5 * np.tanh(0.5 * x))"
_ACTIVATION_EXPRESSIONS: dict[type, Callable[[Any], str]] = {
    nn.Tanh: lambda _: "np.tanh(x)",
    nn.ReLU: lambda _: "np.maximum(x, 0)",
    nn.LeakyReLU: lambda layer: f"np.where(x > 0, x, {float(layer.negative_slope)} * x)",
    nn.ELU: lambda layer: f"np.where(x > 0, x, {float(layer.alpha)} * np.expm1(np.minimum(x, 0)))",
    nn.Sigmoid: lambda _: _SIGMOID_EXPRESSION,
    nn.SiLU: lambda _: f"x * {_SIGMOID_EXPRESSION}",
    nn.GELU: lambda layer: (
        "0.5 * x * (1 + np.vectorize(math.erf, otypes=[x.dtype])(x / math.sqrt(2)))"
        if layer.approximate == "none"
        else "0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))"
    ),
}

# User-supplied text enters the module only through `_format_key`, as an ASCII literal.
_MODULE_TEMPLATE = '''\
"""A policy exported by sb3_pg. It needs only NumPy{usage}"""

{imports}


{controller_class}def act(observation{masks_parameter}):
    """Return the action for one {observation}, or the actions for a batch."""
    x, batch_shape = _flatten_observation(observation, SUBSPACES)
    return _compute_action(x, batch_shape{masks})


def _compute_action(x, batch_shape{masks}):
{body}


def _flatten_observation(observation, subspaces):
    """Validate the observation. Return it as a 2D array, with zero-based discrete values, and its batch shape."""
    columns = []
    for key, shape, is_image, start, value_count in subspaces:
        x = np.asarray(observation if key is None else observation[key], np.float64)
        if is_image and x.ndim >= 3 and x.shape[-3:] != shape:
            x = np.moveaxis(x, -1, -3)
        if x.shape != shape and (not x.ndim or x.shape[1:] != shape):
            raise ValueError(f"Unexpected observation shape {{x.shape}}: expected {{shape}} or a batch{hint}")
        batch_shape = x.shape[: x.ndim - len(shape)]
        x = x.reshape(-1, int(np.prod(shape))) - start
        if not np.isfinite(x).all():
            raise ValueError(f"observation must be finite, got {{x}}")
        if value_count is not None and not ((x >= 0) & (x < value_count) & (x % 1 == 0)).all():
            raise ValueError(f"Expected one of {{value_count}} discrete values from {{start}}, got {{x + start}}")
        columns.append(x)
    return np.concatenate(columns, axis=1), batch_shape


{functions}# Each entry is (key, shape, is_image, start, value_count). value_count is None for a Box.
{subspaces}
{action_keys}
{constants}
'''

_HISTORY_USAGE_TEXT = """.

    controller = Controller()
    controller.reset()                    # at the start of each episode
    action = controller.act(observation)  # at each step
"""

_CONTROLLER_TEMPLATE = '''\
class Controller:
    """Takes one raw observation per step, and maintains the observation history that the policy needs."""

    def __init__(self):
        self.reset()

    def reset(self):
        """Clear the history. Call this method at the start of each episode."""
        self.history, self.started = INITIAL_HISTORY, False
        # If the applied action differs from the one that `act` returned, assign it to this attribute.
        self.last_action = INITIAL_ACTION

    def act(self, observation{masks_parameter}):
        """Return the action for the next raw observation."""
        x, batch_shape = _flatten_observation(observation, RAW_SUBSPACES)
        if batch_shape:
            raise ValueError(f"Expected one observation, got a batch of {{batch_shape}}. Use one Controller per plant.")
        last_action = _flatten_parts(self.last_action, ACTION_KEYS) if self.started else INITIAL_ACTION
        state = np.concatenate([self.history, x[0] + RAW_START, last_action])
        row = int(self.started)
        history = _update_history(self.history, state[HISTORY_SOURCES[row]], *HISTORY_COEFFICIENTS[row])
        action = _compute_action(history[None], (){masks})
        self.history, self.started, self.last_action = history, True, copy.deepcopy(action)
        return action


'''


class _NumpySourceBuilder:
    """Collects the statements of ``_compute_action``, and the functions and constants that they refer to."""

    def __init__(self) -> None:
        self.body: list[str] = []
        self.functions: list[str] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_constant(self, name: str, value: Any) -> str:
        """Register an array or a tensor as a module constant, and return its identifier."""
        self.constants[name.upper()] = value.detach().cpu().numpy() if isinstance(value, th.Tensor) else value
        return name.upper()

    def add_function(self, name: str, original: Callable[..., Any]) -> None:
        """Copy the source of ``original`` into the module as ``_name``, without annotations and decorators."""
        function = ast.parse(textwrap.dedent(inspect.getsource(original))).body[0]
        assert isinstance(function, ast.FunctionDef)
        function.name, function.decorator_list, function.returns = f"_{name}", [], None
        for argument in function.args.args:
            argument.annotation = None
        self.functions.append(ast.unparse(function) + "\n\n\n")

    def add_history(self, history: HistoryTransform) -> None:
        """Add the function and the constants that the generated ``Controller`` class uses."""
        tables = history.tables
        self.add_function("update_history", compute_history_value)
        self.add_function("flatten_parts", flatten_parts)
        self.add_constant("raw_start", get_start_values(history.raw_layout))
        self.add_constant("initial_history", tables.initial_state[: tables.width])
        self.add_constant("initial_action", tables.initial_state[tables.width + tables.n_signals :])
        self.add_constant("history_sources", tables.source_indices)
        self.add_constant("history_coefficients", tables.coefficients)

    def add_feature_map(self, name: str, features: FeatureMap) -> None:
        """Append a call of the formula of ``features``, with its buffers as constants."""
        if not type(features).__module__.startswith("sb3_pg."):
            raise ValueError(f"A .py export does not support the features {type(features).__name__}; export to .onnx")
        self.add_function(f"compute_{name}", features.compute_features)
        constants = [self.add_constant(f"{name}_{key}", value) for key, value in features.named_buffers()]
        self.body.append(f"x = _compute_{name}({', '.join(['np', *constants, 'x'])})")

    def add_layer(self, layer_index: int, layer: Any) -> None:
        """Append the forward pass of an activation, layer normalization or linear layer."""
        if type(layer) in _ACTIVATION_EXPRESSIONS:
            self.body.append(f"x = {_ACTIVATION_EXPRESSIONS[type(layer)](layer)}")
            return
        if type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1:
            self.body.append(f"x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + {layer.eps:g})")
            product_template = "x * {}"
        elif type(layer) in (nn.Linear, SparseLinear):
            product_template = "x @ {}.T" if type(layer) is nn.Linear else "{}[x].sum(axis=1)"
        else:
            raise ValueError(f"A .py export does not support the layer {type(layer).__name__}; export to .onnx")
        if layer.weight is not None:
            bias = "" if layer.bias is None else f" + {self.add_constant(f'bias_{layer_index}', layer.bias)}"
            weight = self.add_constant(f"weight_{layer_index}", layer.weight)
            self.body.append(f"x = {product_template.format(weight)}{bias}")

    def add_action_decoding(self, codec: ActionCodec) -> None:
        """Append the statements that convert the actor's output to an action of the environment and return it."""
        if codec.mask_size:
            logits = f"x[:, :{codec.mask_size}]"
            self.body += [
                "if action_masks is not None:",
                f"    {logits} = np.where(np.reshape(action_masks, (-1, {codec.mask_size})), {logits}, -np.inf)",
            ]
        if not isinstance(codec, MixedActions):
            self._add_part_decoding("action", codec.parts[0])
            self.body.append("return action.reshape(batch_shape + action.shape[1:])")
            return
        names = [f"action_{index}" for index in range(len(codec.parts))]
        for name, part in zip(names, codec.parts, strict=True):
            self._add_part_decoding(name, part)
        self.add_function("zip_action_parts", zip_action_parts)
        dict_keys = "None" if codec.dict_keys is None else "ACTION_KEYS"
        self.body += [
            f"actions = _zip_action_parts([{', '.join(names)}], {codec.is_scalar}, {dict_keys})",
            "return actions if batch_shape else actions[0]",
        ]

    def _add_part_decoding(self, name: str, part: ActionPart) -> None:
        """Append the statements that assign a batch of the actions of ``part`` to the variable ``name``."""
        codec, outputs = part.codec, f"x[:, {part.outputs.start}:{part.outputs.stop}]"
        if isinstance(codec, BoxActions):
            values = {"center": codec.center, "scale": codec.half_range, "low": codec.env_low, "high": codec.env_high}
            center, scale, low, high = (self.add_constant(f"{name}_{key}", value) for key, value in values.items())
            self.body.append(f"{name} = np.clip({center} + {scale} * {outputs}, {low}, {high})")
            self.body += [f"{name} = np.rint({name})"] * codec.rounds
        else:
            head_offsets = self.add_constant(f"{name}_head_offsets", np.cumsum(codec.sizes)[:-1])
            start = self.add_constant(f"{name}_start", codec.start)
            self.body += [
                f"heads = np.split({outputs}, {head_offsets}, axis=1)",
                f"{name} = np.stack([head.argmax(axis=1) for head in heads], axis=1) + {start}",
            ]
        dtype = np.dtype(codec.space.dtype).name
        self.body.append(f"{name} = {name}.astype({dtype!r}).reshape({(-1, *map(int, codec.shape))})")


def _format_key(key: Any) -> str:
    if key is not None and not isinstance(key, (str, int, np.integer)):
        raise ValueError(f"A .py export needs Dict keys that are strings or integers, got {key!r}")
    return "None" if key is None else ascii(str.__str__(key)) if isinstance(key, str) else str(int(key))


def _format_subspace(part: ObservationComponent) -> str:
    start, value_count = (
        (0, None) if part.sizes is None or part.start is None else (part.start.tolist(), part.sizes.tolist())
    )
    shape = tuple(map(int, part.shape))
    return f"    ({_format_key(part.key)}, {shape}, {is_image_space(part.space)}, {start}, {value_count}),"


def _format_subspaces(name: str, layout: ObservationCodec) -> str:
    return "\n".join([f"{name} = [", *map(_format_subspace, layout.components), "]"])


def _format_constant(name: str, array: np.ndarray) -> str:
    """Return an assignment that reproduces ``array`` exactly. NumPy prints the shortest round-trip digits."""
    elements = ", ".join(str(value).replace("inf", "np.inf") for value in array.ravel())
    if len(elements) > 60:
        lines = textwrap.wrap(elements, 116, break_on_hyphens=False)
        elements = "".join(f"\n    {line}" for line in lines) + "\n"
    return f"{name} = np.array([{elements}], {array.dtype.name!r})" + (f".reshape({array.shape})" * (array.ndim != 1))


def build_numpy_export(trained_policy: TrainedPolicy) -> tuple[bytes, Callable[[np.ndarray], list[np.ndarray]]]:
    """Return the module's source, and a function that runs it on the flat raw observations of one episode.

    That function returns one batch for each part of the action.
    """
    policy, builder, normalization = trained_policy.policy, _NumpySourceBuilder(), trained_policy.get_normalization()
    encoder, layers = policy.actor_encoder, get_plain_layers(copy.deepcopy(policy.actor_network).cpu())
    if policy.has_extractor or layers is None:
        component = "a features extractor" if policy.has_extractor else "an actor that is not a sequence of layers"
        raise ValueError(f"A .py export does not support {component}; export to .onnx")
    dtype = str(policy.dtype).removeprefix("torch.")
    if normalization is not None:
        mean, std, clip = map(builder.add_constant, ("vec_mean", "vec_std", "vec_clip"), normalization, strict=True)
        builder.body.append(f"x = np.clip((x - {mean}) / {std}, -{clip}, {clip}).astype('float32')  # VecNormalize")
    input_dtype = str(encoder.get_input_dtype(policy.observations, policy.dtype)).removeprefix("torch.")
    builder.body.append(f"x = x.astype({input_dtype!r})")
    if encoder.expansion is not None:
        builder.add_feature_map("expansion", encoder.expansion)
    if encoder.normalizer is not None:
        mean, inverse_std = map(
            builder.add_constant,
            ("obs_mean", "obs_inverse_std"),
            (encoder.normalizer.mean, encoder.normalizer.compute_gain()),
            strict=True,
        )
        clip = f".clip({-encoder.clip}, {encoder.clip})" if np.isfinite(encoder.clip) else ""
        builder.body.append(f"x = ((x - {mean}) * {inverse_std}){clip}.astype({dtype!r})")
    if encoder.features is not None:
        builder.add_feature_map("features", encoder.features)
    for layer_index, layer in enumerate(layers):
        if type(layer) is not LogStd:
            builder.add_layer(layer_index, layer)
    builder.add_action_decoding(policy.actions)
    if trained_policy.history is not None:
        builder.add_history(trained_policy.history)
    constant_count = sum(array.size for array in builder.constants.values())
    check_count(constant_count, MAX_CONSTANT_COUNT, "constant values in a .py export", "Export to .onnx.")
    source, raw_layout = _format_module(trained_policy, builder), trained_policy.raw_layout
    namespace: dict[str, Any] = {}
    exec(compile(source, "<export>", "exec"), namespace)

    def run_export(raw_obs: np.ndarray) -> list[np.ndarray]:
        if trained_policy.history is None:
            return policy.actions.split_batch(namespace["act"](raw_layout.unflatten(raw_obs)))
        exported_controller = namespace["Controller"]()
        return policy.actions.split_batch([exported_controller.act(raw_layout.unflatten(row)) for row in raw_obs])

    return source.encode(), run_export


def _format_module(trained_policy: TrainedPolicy, builder: _NumpySourceBuilder) -> str:
    body, has_history = "\n".join(f"    {line}" for line in builder.body), trained_policy.history is not None
    codec = trained_policy.policy.actions
    supports_masks = codec.mask_size > 0
    mask_fragments = {
        "masks_parameter": ", action_masks=None" * supports_masks,
        "masks": ", action_masks" * supports_masks,
    }
    subspaces = [
        _format_subspaces("SUBSPACES", trained_policy.policy.observations),
        *[_format_subspaces("RAW_SUBSPACES", trained_policy.raw_layout)] * has_history,
    ]
    standard_imports = "import copy\n" * has_history + "import math\n" * ("math." in body)
    return _MODULE_TEMPLATE.format(
        usage=_HISTORY_USAGE_TEXT if has_history else ": `action = act(observation)`.",
        imports=standard_imports + "\n" * bool(standard_imports) + "import numpy as np",
        controller_class=_CONTROLLER_TEMPLATE.format(**mask_fragments) * has_history,
        observation="observation that includes its history" if has_history else "raw observation",
        hint=". Pass raw observations to Controller().act." * has_history,
        body=body,
        functions="".join(builder.functions),
        subspaces="\n".join(subspaces),
        action_keys=f"ACTION_KEYS = [{', '.join(_format_key(part.key) for part in codec.parts)}]",
        constants="\n".join(_format_constant(name, array) for name, array in builder.constants.items()),
        **mask_fragments,
    )
