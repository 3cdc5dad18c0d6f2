"""Conversion of a policy to an ONNX graph, by tracing its torch modules."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_pg.envs.history_buffer import RESET_ROW, STEP_ROW, compute_history_value
from sb3_pg.inference.history import HistoryTransform
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.policies.actions import BoxActions, DiscreteActions
from sb3_pg.policies.observations import ObservationComponent

OPSET_VERSION = 18


def _compute_mode(codec: BoxActions | DiscreteActions, outputs: th.Tensor) -> th.Tensor:
    """Compute the deterministic action of one part, in the environment's units, from its μ or its logits."""
    if isinstance(codec, BoxActions):
        action = codec.compute_tensor_mean(outputs.double())
        action = th.minimum(th.maximum(action, th.tensor(codec.env_low)), th.tensor(codec.env_high))
        return codec.convert_tensor_to_env(action.round() if codec.rounds else action)
    heads = [head.argmax(dim=1) for head in outputs.split(codec.sizes.tolist(), dim=1)]
    return codec.convert_tensor_to_env(th.stack(heads, dim=1))


class _PolicyGraph(nn.Module):
    """Maps one batched tensor per observation subspace to each part of the action and to any logits."""

    def __init__(self, trained_policy: TrainedPolicy):
        super().__init__()
        policy, normalization = trained_policy.policy, trained_policy.get_normalization()
        self.components, self.codec, self.dtype = policy.observations.components, policy.actions, policy.dtype
        self.actor, self.encoder = copy.deepcopy(policy.actor_network).cpu(), copy.deepcopy(policy.actor_encoder)
        stages = self.encoder.expansion, self.encoder.normalizer, self.encoder.features
        self.stages = nn.ModuleList(stage for stage in stages if stage is not None)
        self.input_dtype = self.encoder.get_input_dtype(policy.observations, policy.dtype)
        self.normalization = None if normalization is None else th.from_numpy(normalization)
        self.action_dtypes = [th.from_numpy(np.zeros(0, part.codec.space.dtype)).dtype for part in self.codec.parts]

    def forward(self, *subspace_tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        columns = []
        for part, tensor in zip(self.components, subspace_tensors, strict=True):
            tensor = tensor.reshape(-1, part.width)
            tensor = tensor if part.start is None else tensor.long() - th.tensor(part.start)
            columns.append(tensor.to(self.input_dtype if self.normalization is None else th.float64))
        return self.compute_outputs(th.cat(columns, dim=1))

    def compute_outputs(self, x: th.Tensor) -> tuple[th.Tensor, ...]:
        """Return the graph's outputs for flat observations ``x`` of shape (batch, policy observation size)."""
        if self.normalization is not None:
            mean, std, clip = self.normalization
            x = th.maximum(th.minimum((x - mean) / std, clip), -clip).float().to(self.dtype)
        actor_output, mask_size = self.actor(self.encoder(x, self.dtype)), self.codec.mask_size
        actions = [
            _compute_mode(part.codec, actor_output[:, part.outputs]).to(dtype)
            for part, dtype in zip(self.codec.parts, self.action_dtypes, strict=True)
        ]
        return (*actions, actor_output[:, :mask_size]) if mask_size else tuple(actions)


class _HistoryPolicyGraph(nn.Module):
    """Takes ``memory`` as its last input, and returns ``next_memory`` as its last output.

    A row of ``memory`` contains a flag that is 1 after the first step, the history, and the last action.
    """

    def __init__(self, trained_policy: TrainedPolicy, history: HistoryTransform):
        super().__init__()
        tables = history.tables
        self.policy_graph = _PolicyGraph(trained_policy)
        self.components = history.raw_layout.components
        self.history_size = tables.width
        self.source_indices, self.coefficients = (
            [th.tensor(row) for row in table] for table in (tables.source_indices, tables.coefficients)
        )
        self.initial_state = th.tensor(np.delete(tables.initial_state, tables.width + np.arange(tables.n_signals)))

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        *subspace_tensors, memory = inputs
        signals = [
            tensor.reshape(-1, part.width).double()
            for part, tensor in zip(self.components, subspace_tensors, strict=True)
        ]
        has_started = memory[:, :1] > 0
        stored_state = th.where(has_started, memory[:, 1:], self.initial_state)
        previous_history = stored_state[:, : self.history_size]
        state = th.cat([previous_history, *signals, stored_state[:, self.history_size :]], dim=1)
        first_step_history, later_step_history = (
            compute_history_value(
                previous_history, state.index_select(1, self.source_indices[row]), *self.coefficients[row]
            )
            for row in (RESET_ROW, STEP_ROW)
        )
        history = th.where(has_started, later_step_history, first_step_history)
        outputs = self.policy_graph.compute_outputs(
            history if self.policy_graph.normalization is not None else history.to(self.policy_graph.input_dtype)
        )
        last_actions = [
            outputs[index].reshape(-1, part.codec.width).double()
            for index, part in enumerate(self.policy_graph.codec.parts)
        ]
        return *outputs, th.cat([th.ones_like(memory[:, :1]), history, *last_actions], dim=1)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings and log messages, which concern only its internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)


def _get_input_name(part: ObservationComponent) -> str:
    return "observation" if part.key is None else f"observation_{part.key}"


def _add_channels_last_support(graph: Any, index: int, part: ObservationComponent) -> None:
    """Make input ``index`` accept images with channels first or last, as ``predict`` does.

    A saved model does not record which format its environment used.
    """
    from onnx import TensorProto, helper

    name, image_name = _get_input_name(part), f"image_{index}"
    for node in graph.node:
        node.input[:] = [image_name if source == name else source for source in node.input]
    for axis, dimension in enumerate(graph.input[index].type.tensor_type.shape.dim[1:]):
        dimension.dim_param = f"{image_name}_axis_{axis}"

    def make_branch(label: str, axis_order: list[int]) -> Any:
        output = helper.make_tensor_value_info(f"{image_name}_{label}", TensorProto.UINT8, ["batch", *part.shape])
        return helper.make_graph(
            [helper.make_node("Transpose", [name], [output.name], perm=axis_order)], label, [], [output]
        )

    identity_branch = make_branch("channels_first", [0, 1, 2, 3])
    transpose_branch = make_branch("channels_last", [0, 3, 1, 2])
    nodes = [
        helper.make_node("Shape", [name], [f"{image_name}_axis"], start=1, end=2),
        helper.make_node("Constant", [], [f"{image_name}_channels"], value_ints=[part.shape[0]]),
        helper.make_node(
            "Equal", [f"{image_name}_axis", f"{image_name}_channels"], [f"{image_name}_is_channels_first"]
        ),
        helper.make_node(
            "If",
            [f"{image_name}_is_channels_first"],
            [image_name],
            then_branch=identity_branch,
            else_branch=transpose_branch,
        ),
    ]
    for node in reversed(nodes):
        graph.node.insert(0, node)


def build_onnx_export(trained_policy: TrainedPolicy) -> tuple[bytes, Callable[[np.ndarray], list[np.ndarray]]]:
    """Return the serialized graph, and a function that runs it on the flat raw observations of one episode.

    That function returns one batch for each part of the action.
    """
    if not all(find_spec(package) for package in ("onnx", "onnxscript", "onnxruntime")):
        raise ValueError("An .onnx export needs the onnx extra: run pip install '.[onnx]' in a clone of sb3_pg")
    import onnxruntime

    policy, raw_layout, history = trained_policy.policy, trained_policy.raw_layout, trained_policy.history
    parts, options = raw_layout.components, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def build_inputs(raw_obs: np.ndarray) -> dict[str, np.ndarray]:
        observation = raw_layout.unflatten(raw_obs)
        return {_get_input_name(part): observation if part.key is None else observation[part.key] for part in parts}

    example_inputs = build_inputs(np.tile(raw_layout.create_example(), (2, 1)))
    action_names = ["action" if part.key is None else f"action_{part.key}" for part in policy.actions.parts]
    output_names = action_names + ["preferences"] * (policy.actions.mask_size > 0)
    if history is not None:
        example_inputs["memory"] = np.zeros((2, 1 + history.tables.width + policy.actions.width))
        output_names.append("next_memory")
    batch_dim = th.export.Dim("batch")
    try:
        with _suppress_warnings():
            module = _PolicyGraph(trained_policy) if history is None else _HistoryPolicyGraph(trained_policy, history)
            program = th.onnx.export(
                module.eval(),
                tuple(map(th.from_numpy, example_inputs.values())),
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_shapes=(tuple({0: batch_dim} for _ in example_inputs),),
                opset_version=OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        model = program.model_proto
        graph: Any = model.graph
        for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
            del entry.metadata_props[:]  # They contain stack traces with local file paths.
        for index, part in enumerate(parts):
            if is_image_space(part.space) and part.shape[0] != part.shape[1]:
                _add_channels_last_support(model.graph, index, part)
        contents = model.SerializeToString()
        session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # The exception types of torch and onnxruntime have no common base class.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ValueError(f"The policy cannot be exported to ONNX: {reason}") from error

    def run_export(raw_obs: np.ndarray) -> list[np.ndarray]:
        if history is None:
            return session.run(action_names, build_inputs(raw_obs))
        actions, memory = [], example_inputs["memory"][:1]
        for row in raw_obs:
            *action, memory = session.run([*action_names, "next_memory"], {**build_inputs(row[None]), "memory": memory})
            actions.append(action)
        return [np.concatenate(rows) for rows in zip(*actions, strict=True)]

    return contents, run_export
