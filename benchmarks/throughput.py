"""
Measure the steps per second of ``learn`` and the calls per second of ``predict``, relative to SB3's algorithms.

Each case has one thread, one environment, default arguments except for the policy, and the same network as its
baseline. Each rate is the median of short interleaved samples, after a warm-up that includes compilation.
"""

from typing import Any, NamedTuple

from common import (
    ResultStore,
    Workload,
    create_argument_parser,
    create_call_workload,
    create_learning_workload,
    limit_to_one_thread,
    measure_rates,
    print_rate_ratios,
)
from sb3_contrib import TRPO
from stable_baselines3 import A2C, DDPG, PPO
from torch import nn

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
LINEAR, MLP, AUTOGRAD = "linear", "64x64", "64x64 by autograd"


class UnsupportedTanh(nn.Tanh):
    """An activation that the compiled backend does not recognize, which forces the autograd backend."""


NETWORKS = {
    LINEAR: {"net_arch": []},
    MLP: {"net_arch": [64, 64]},
    AUTOGRAD: {"net_arch": [64, 64], "activation_fn": UnsupportedTanh},
}
# name -> (class, arguments, batch size of the workload)
BASELINES = {
    "A2C, n_steps=1": (A2C, {"n_steps": 1}, 10),
    "A2C, n_steps=200": (A2C, {"n_steps": 200}, 200),
    "A2C, n_steps=500": (A2C, {"n_steps": 500}, 500),
    "DDPG": (DDPG, {"batch_size": 64, "learning_starts": 10, "buffer_size": 100_000}, 20),
    "TRPO": (TRPO, {}, 2048),
    "PPO": (PPO, {}, 2048),
}
# The variants that update at every step without replay, with their arguments.
VARIANTS = {
    ("ActorCritic", "one-step"): {"trace_lambda": 0},
    ("ActorCritic", "compatible"): {"critic": "compatible"},
    ("ActorCritic", "natural"): {"critic": "compatible", "natural": True},
    ("ActorCritic", "average reward"): {"average_reward": True},
    ("ActorCritic", "Off-PAC"): {"behavior_policy": "uniform"},
    ("DPG", "compatible"): {"critic": "compatible"},
    ("DPG", "natural"): {"critic": "compatible", "natural": True},
    ("DPG", "gq"): {"critic": "gq"},
    ("DPG", "gradient"): {"critic": "gradient"},
    ("DPG", "q"): {"critic": "q"},
}
DEFAULT_VARIANTS = [("DPG", "compatible", LINEAR), ("DPG", "gradient", MLP)]


class WorkloadSpec(NamedTuple):
    """One workload to time: an sb3_pg algorithm or a baseline, with its environment and network."""

    name: str
    env_id: str
    network: str = ""
    variant: str = ""
    predict: bool = False

    def create_model(self) -> Any:
        import sb3_pg

        policy_kwargs = dict(NETWORKS[self.network])
        if self.name in BASELINES:
            algorithm, kwargs, _ = BASELINES[self.name]
            if self.network == AUTOGRAD:
                policy_kwargs["share_features_extractor"] = False
            return algorithm("MlpPolicy", self.env_id, policy_kwargs=policy_kwargs, seed=0, device="cpu", **kwargs)
        algorithm = getattr(sb3_pg, self.name)
        kwargs = VARIANTS[self.name, self.variant] if self.variant else {}
        if self.network == LINEAR:
            return algorithm("LinearPolicy", self.env_id, seed=0, **kwargs)
        if self.name == "DPG":  # Every case updates at each step.
            kwargs = {"critic": "gradient", "buffer_size": 0, **kwargs}
        return algorithm("MlpPolicy", self.env_id, policy_kwargs=policy_kwargs, seed=0, **kwargs)

    def create_workload(self) -> Workload:
        model = self.create_model()
        if self.predict:
            observation = model.env.reset()[0]
            return create_call_workload(lambda: model.predict(observation, deterministic=True))
        if self.name in BASELINES:
            return create_learning_workload(model, BASELINES[self.name][2])
        if ("autograd" in model.policy.runtime().describe_backends()) != (self.network == AUTOGRAD):
            raise RuntimeError(
                f"{self} expected the backend of {self.network!r}, got {model.policy.runtime().describe_backends()}"
            )
        if self.name == "NPG":
            return create_learning_workload(model, model.n_steps)
        return create_learning_workload(model, 1000 if self.name == "REINFORCE" else 100)


def list_cases() -> dict[str, tuple[WorkloadSpec, WorkloadSpec]]:
    """Return the measured workload and its baseline for each case name."""
    cases = {}

    def add_case(group: str, candidate: WorkloadSpec, baseline: WorkloadSpec) -> None:
        name = ", ".join(
            part for part in (candidate.name, candidate.variant, candidate.network, candidate.env_id) if part
        )
        cases[f"{group}: {name}"] = candidate, baseline

    baseline_names = {"ActorCritic": "A2C, n_steps=1", "REINFORCE": "A2C, n_steps=500"}
    for env_id in (CARTPOLE, PENDULUM):
        names = [*baseline_names, "DPG"] if env_id == PENDULUM else list(baseline_names)
        for network in (LINEAR, MLP):
            for name, baseline_name in baseline_names.items():
                add_case("learn", WorkloadSpec(name, env_id, network), WorkloadSpec(baseline_name, env_id, network))
            if "DPG" in names:
                add_case("learn", WorkloadSpec("DPG", env_id, network), WorkloadSpec("DDPG", env_id, MLP))
        add_case("learn", WorkloadSpec("NPG", env_id, LINEAR), WorkloadSpec("TRPO", env_id, MLP))
        for name in [*names, "NPG"]:
            add_case(
                "predict", WorkloadSpec(name, env_id, MLP, predict=True), WorkloadSpec("PPO", env_id, MLP, predict=True)
            )
    # Pendulum's episodes have a fixed length, so that both algorithms update equally often.
    for name, baseline_name in [("ActorCritic", "A2C, n_steps=1"), ("REINFORCE", "A2C, n_steps=200"), ("DPG", "DDPG")]:
        add_case("autograd", WorkloadSpec(name, PENDULUM, AUTOGRAD), WorkloadSpec(baseline_name, PENDULUM, AUTOGRAD))
    for name, variant in VARIANTS:
        env_id = PENDULUM if name == "DPG" else CARTPOLE
        for network in (LINEAR, MLP):
            if (name, variant, network) not in DEFAULT_VARIANTS:
                add_case("variant", WorkloadSpec(name, env_id, network, variant), WorkloadSpec(name, env_id, network))
    return dict(sorted(cases.items(), key=lambda item: item[0].partition(":")[0]))


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    results = ResultStore("throughput", ["case"])
    selected_cases = {case: spec_pair for case, spec_pair in list_cases().items() if args.filter.search(case)}
    limit_to_one_thread()
    for env_id in [] if args.table else (CARTPOLE, PENDULUM):
        env_cases = {case: spec_pair for case, spec_pair in selected_cases.items() if spec_pair[0].env_id == env_id}
        specs = dict.fromkeys(spec for spec_pair in env_cases.values() for spec in spec_pair)
        measured_rates = measure_rates({spec: spec.create_workload() for spec in specs}, sample_count=5)
        for case, (candidate, baseline) in env_cases.items():
            baseline_label = (
                "default variant" if candidate.variant else ", ".join(filter(None, (baseline.name, baseline.network)))
            )
            results.add_row(
                {
                    "case": case,
                    "rate": measured_rates[candidate],
                    "baseline": baseline_label,
                    "baseline_rate": measured_rates[baseline],
                }
            )
    print_rate_ratios(results, selected_cases)


if __name__ == "__main__":
    main()
