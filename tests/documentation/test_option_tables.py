"""The documented defaults match the option declarations and constructed models, and relative links resolve."""

import ast
import inspect
import itertools
import math
import re
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.settings.options import SameAs, is_auto

ROOT = Path(__file__).parents[2]
PAGES = {REINFORCE: "reinforce.md", ActorCritic: "actor_critic.md", DPG: "dpg.md", NPG: "npg.md"}
POLICY_PAGE = "policies.md"
#: The cell of a default whose value is in a table with a "Condition" column.
COMPUTED = "computed"


def read_page(page):
    return (ROOT / "docs" / page).read_text("utf-8")


@cache
def parse_tables(page, first_header):
    """Return the tables whose first column is ``first_header``. Each is a list of rows of cells, header first."""
    tables = re.findall(rf"^\| {first_header} \|.*\n(?:\|.*\n)+", read_page(page), re.M)
    rows_by_table = [[line for line in table.splitlines() if not line.startswith("|--")] for table in tables]
    return [[[cell.strip() for cell in row.split("|")[1:-1]] for row in rows] for rows in rows_by_table]


def parse_default_cells(page, first_header="Argument"):
    """Map each argument name to its cells in the default and textbook columns."""
    ((_, *rows),) = parse_tables(page, first_header)
    return {name.strip("`"): (default, textbook) for name, default, textbook, _ in rows}


def parse_algorithm_defaults(algorithm):
    return parse_default_cells("algorithms.md") | parse_default_cells(PAGES[algorithm])


def matches_declaration(cell, declared):
    if isinstance(declared, SameAs):
        return cell == f"`{declared.name}`"
    if callable(declared):
        return cell == COMPUTED
    documented = ast.literal_eval(cell.strip("`"))
    return documented == declared and type(documented) is type(declared)


@pytest.mark.parametrize("algorithm", PAGES)
def test_argument_table_matches_declared_options(algorithm):
    documented = parse_algorithm_defaults(algorithm)
    assert set(documented) == set(algorithm.get_options())
    for name, option in algorithm.get_options().items():
        default, textbook = documented[name]
        assert matches_declaration(default, option.default), name
        assert textbook == "" if is_auto(option.textbook) else matches_declaration(textbook, option.textbook), name


def get_parameter_defaults(algorithm):
    parameters = inspect.signature(algorithm).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}


@pytest.mark.parametrize("algorithm", PAGES)
def test_constructor_signature_matches_declared_options(algorithm):
    declared = {name: option.signature_default for name, option in algorithm.get_options().items()}
    assert get_parameter_defaults(algorithm) == get_parameter_defaults(PolicyGradient) | declared


def test_immutable_options_are_listed():
    listed = re.search(r"so\s+they\s+cannot\s+change:(.*?)\.", read_page("algorithms.md"), re.S)[1]
    options = [item for algorithm in PAGES for item in algorithm.get_options().items()]
    assert set(re.findall(r"`(\w+)`", listed)) == {name for name, option in options if option.on_change == "raise"}


@dataclass(frozen=True)
class PolicyCase:
    """A policy, its observation space, and the features that its actor and its critic read if they are linear."""

    policy: str
    observation_space: spaces.Space
    policy_kwargs: dict = field(default_factory=dict)
    is_sparse: bool = False
    actor_feature_count: int = 3
    critic_feature_count: int = 128  # Random Fourier features.


VECTOR_SPACE = spaces.Box(-1, 1, (3,))
MLP = PolicyCase("MlpPolicy", VECTOR_SPACE)
LINEAR = PolicyCase("LinearPolicy", VECTOR_SPACE)
TILES = PolicyCase("LinearPolicy", VECTOR_SPACE, {"features": {"kind": "tiles", "n_tiles": 2}}, True, 8, 8)
TABLE = PolicyCase("LinearPolicy", spaces.Discrete(5), {}, True, 1, 1)
CNN = PolicyCase("CnnPolicy", spaces.Box(0, 255, (1, 36, 36), np.uint8))

#: Pairs of an action space and a number of environments.
ENV_CASES = [(spaces.Discrete(2), 3), (spaces.Box(-1, 1, (1,)), 1), (spaces.Box(-1, 1, (7,)), 20)]
TEXTBOOK = {"preset": "textbook"}
#: Constructor arguments, each tested with ``MLP``, ``LINEAR``, ``TILES`` and ``TABLE``.
VARIANTS = {
    REINFORCE: [{"baseline": "leave_one_out"}],
    ActorCritic: [
        {"critic": "compatible"},
        {"natural": True},
        {"average_reward": True},
        {"n_steps": 8},
        {"vf_coef": 0.25},
        {"use_rms_prop": True},
        {"use_rms_prop": False},
        {"critic": "gtd"},
        {**TEXTBOOK, "average_reward": True},
        {**TEXTBOOK, "critic": "gtd"},
    ],
    DPG: [
        *({"critic": critic} for critic in ("compatible", "gq", "lstsq", "gradient", "q")),
        {"natural": True},
        {"natural": True, "critic": "lstsq"},
        {"train_freq": 4},
        {"replay_buffer_class": NStepReplayBuffer},
        {"batch_size": 32, "learning_rate": 0.005},
        {"auxiliary_learning_rate": 0.005},
        {**TEXTBOOK, "buffer_size": 1000},
        {**TEXTBOOK, "buffer_size": 1000, "step_rule": "adam"},
    ],
    NPG: [{"critic": "network"}, {"critic": "lstsq"}],
}
NETWORK_CRITIC = {"policy_kwargs": {"net_arch": {"vf": [8]}}}
#: Pairs of a policy and constructor arguments, for the conditions that ``VARIANTS`` does not cover.
SPECIAL_CASES = {
    REINFORCE: [(TABLE, NETWORK_CRITIC)],
    ActorCritic: [
        (LINEAR, NETWORK_CRITIC),
        (MLP, {"policy_kwargs": {"optimizer_class": "Adam"}}),
        (MLP, {"behavior_policy": lambda observation: "uniform"}),
    ],
    DPG: [(MLP, {"policy_kwargs": {"net_arch": {"pi": []}}}), (PolicyCase("MlpPolicy", spaces.Box(-1, 1, (4,))), {})],
    NPG: [
        (LINEAR, NETWORK_CRITIC),
        (PolicyCase("MlpPolicy", spaces.Discrete(5)), {"critic": "lstsq", "policy_kwargs": {"net_arch": [8]}}),
        (PolicyCase("LinearPolicy", spaces.Discrete(1001), {}, True, 1, 1), {}),
    ],
}


class StubEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def generate_models(algorithm):
    """Yield each model of the test grid, with its ``PolicyCase`` and the names of the arguments that were passed."""
    variants = [{}, TEXTBOOK, *([] if algorithm is NPG else [{"step_rule": "sgd"}]), *VARIANTS[algorithm]]
    cases = [*itertools.product([MLP, LINEAR, TILES, TABLE], variants), (CNN, {}), *SPECIAL_CASES[algorithm]]
    for (case, arguments), (action_space, n_envs) in itertools.product(cases, ENV_CASES):
        if algorithm is DPG and not isinstance(action_space, spaces.Box):
            continue
        env = DummyVecEnv([partial(StubEnv, case.observation_space, action_space)] * n_envs)
        policy_kwargs = case.policy_kwargs | arguments.get("policy_kwargs", {})
        model = algorithm(case.policy, env, **arguments | {"policy_kwargs": policy_kwargs})
        yield model, case, {*arguments, *policy_kwargs}


def create_namespace(model, case):
    """Return the names that a code cell of the tables may use."""
    obs_dim = math.prod(model.observation_space.shape)
    observation_bytes = obs_dim * (1 if case is CNN else 4)
    return {
        **{"sqrt": math.sqrt, "ceil": math.ceil, "log": math.log, "nn": nn},
        **{algorithm.__name__: isinstance(model, algorithm) for algorithm in PAGES},
        **{policy: case.policy == policy for policy in ("LinearPolicy", "CnnPolicy")},
        "critic": None,  # REINFORCE has no such option.
        **{name: getattr(model, name) for name in (*model.get_options(), "n_envs")},
        "k": case.actor_feature_count,
        "k_critic": case.critic_feature_count,
        "obs_dim": obs_dim,
        "action_dim": spaces.flatdim(model.action_space),
        "capacity": min(max(2**31 // (2 * observation_bytes), 1000), 1_000_000),
    }


def evaluate_terms(model, case, passed_names):
    """Map each term that the conditions write in words to whether it is true of ``model``."""
    replay_arguments = [*list(parse_default_cells(PAGES[DPG]))[-10:], "replay_buffer_class"]
    state_count = case.observation_space.n if isinstance(case.observation_space, spaces.Discrete) else 0
    terms = {
        "otherwise": True,
        "Box actions": isinstance(model.action_space, spaces.Box),
        "image observations": case is CNN,
        "replay": isinstance(model, DPG) and model.critic == "q" and model.buffer_size > 0,
        "a custom buffer": "replay_buffer_class" in passed_names,
        "a replay argument passed": not passed_names.isdisjoint(replay_arguments),
        "an empty list in `net_arch`": "net_arch" in passed_names and [] in model.policy.net_arch.values(),
        "one-hot actor": case.policy == "LinearPolicy" and state_count > 0,
        "small table": 2 <= state_count <= 1000,
    }
    for network, key in (("actor", "pi"), ("critic", "vf")):
        is_linear = case is not CNN and not model.policy.net_arch[key]
        terms[f"linear {network}"] = is_linear
        terms[f"sparse {network}"] = is_linear and case.is_sparse
        terms[f"dense {network}"] = is_linear and not case.is_sparse
    return terms


def evaluate_condition(condition, terms, passed_names, namespace):
    """Evaluate a "Condition" cell, whose operands are joined by "and" or by "or"."""

    def evaluate_operand(operand):
        if operand in terms:
            return terms[operand]
        code, passed = re.fullmatch(r"`(.+)`( passed)?", operand).groups()
        return code in passed_names if passed else eval(re.sub(r"^(\w+)=", r"\1 == ", code), namespace)

    alternatives = [alternative.split(" and ") for alternative in condition.split(" or ")]
    return any(all(map(evaluate_operand, operands)) for operands in alternatives)


@cache
def compare_computed_defaults(algorithm):
    """Compare the computed defaults of the algorithm's page and of the policy page with each model of the grid.

    :return: A description of each mismatch, and the (page, column, condition) of each cell that was compared.
    """
    mismatches, compared_cells = [], set()
    default_cells = parse_algorithm_defaults(algorithm) | parse_default_cells(POLICY_PAGE, "Key")
    for model, case, passed_names in generate_models(algorithm):
        namespace, terms = create_namespace(model, case), evaluate_terms(model, case, passed_names)
        for page, owner in ((PAGES[algorithm], model), (POLICY_PAGE, model.policy)):
            for (_, *columns), *rows in parse_tables(page, "Condition"):
                condition, *cells = next(
                    row for row in rows if evaluate_condition(row[0], terms, passed_names, namespace)
                )
                for column, cell in zip(columns, cells, strict=True):
                    name = re.match(r"`(\w+)", column)[1]
                    textbook_cell = default_cells[name][1]
                    is_overridden = model.preset == "textbook" and textbook_cell not in ("", COMPUTED)
                    expected = eval((textbook_cell if is_overridden else cell).strip("`"), namespace)
                    actual = eval(f"owner.{column.strip('`')}", {"owner": owner})
                    compared_cells.add((page, column, condition))
                    if isinstance(expected, float):
                        expected = pytest.approx(expected)
                    if name not in passed_names and actual != expected:
                        mismatches.append(
                            f"{page}: {column} with {condition}: expected {expected}, got {actual} for {case}, "
                            f"{model.action_space} and the arguments {sorted(passed_names)}"
                        )
    return mismatches, compared_cells


@pytest.mark.parametrize("algorithm", PAGES)
def test_computed_defaults_match_constructed_models(algorithm):
    mismatches, _ = compare_computed_defaults(algorithm)
    assert mismatches == []


@pytest.mark.parametrize("page", [*PAGES.values(), POLICY_PAGE])
def test_every_computed_default_has_a_table_whose_rows_are_all_tested(page):
    algorithms = [algorithm for algorithm in PAGES if page in (PAGES[algorithm], POLICY_PAGE)]
    compared_cells = set().union(*(compare_computed_defaults(algorithm)[1] for algorithm in algorithms))
    tables = parse_tables(page, "Condition")
    documented_cells = {(page, column, row[0]) for (_, *columns), *rows in tables for column in columns for row in rows}
    assert documented_cells - compared_cells == set()
    default_cells = parse_default_cells(page, "Key" if page == POLICY_PAGE else "Argument")
    computed_names = {name for name, cells in default_cells.items() if COMPUTED in cells}
    assert {re.match(r"`(\w+)", column)[1] for _, column, _ in documented_cells} == computed_names


@pytest.mark.parametrize("page", PAGES.values())
def test_algorithm_page_cites_test_files_and_no_test_functions(page):
    assert re.search(r"\]\(\.\./tests/\S+/test_\w+\.py\)", read_page(page))
    assert re.findall(r"`test_\w+`", read_page(page)) == []


def read_prose(file):
    """Return the text of a Markdown file without its code blocks."""
    return re.sub(r"^```.*?^```", "", file.read_text("utf-8"), flags=re.S | re.M)


def list_anchors(file):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", read_prose(file), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in list_anchors(target))


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]
    assert [link for link in links if not is_valid_link(page, link)] == []
