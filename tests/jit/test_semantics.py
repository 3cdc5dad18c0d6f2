"""A user's compiled code gives the interpreter's result or exception, or a ``TypeError`` that names the line."""

import linecache
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from gymnasium import spaces

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.envs import CompiledEnv
from sb3_pg.rules import Rule

INTEGERS = [0, 1, -1, 2, 3, -7, 10, 64, 200, 2**40, 2**62, -(2**63)]
FLOATS = [0.0, 1.0, -1.0, 0.5, -2.5, 0.1, 0.15, 2.675, 800.0, 1e200, math.inf, -math.inf, math.nan]
OPERANDS = [
    *("self.n", "self.m", "self.x", "self.y", "self.flag", "self.numpy_x", "self.single", "2", "0.1", "-3"),
    *("self.ints[0]", "self.floats[1]", "self.bytes[0]", "self.singles[0]", "self.flags[0]", "self.list_a[1]"),
]
TEMPLATES = [
    *(f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "<", "==")),
    *("(-{})", "(~{})", "abs({})", "int({})", "float({})", "round({})", "round({}, 1)", "min({}, {})", "max({}, {})"),
    *("math.sqrt({})", "math.log({})", "math.exp({})", "math.floor({})", "math.pow({}, {})", "math.acos({})"),
    *("np.maximum({}, {})", "divmod({}, {})[1]", "divide({}, {})", "({} in self.list_a)", "self.list_a[{}]"),
]


def divide(left, right):
    return left / right


def add(left, right):
    return left + right


class ParameterEnv(CompiledEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(1000)
    static_add = staticmethod(add)

    def __init__(self):
        self.n, self.m, self.x, self.y, self.flag = 2, 0, -2.5, 0.0, True
        self.numpy_x, self.single = np.float64(0), np.float32(0.1)
        self.ints, self.floats, self.flags = np.array([7, 0]), np.array([1.0, math.nan]), np.array([True, True])
        self.bytes, self.singles = np.uint8([200, 100]), np.float32([0.1, 3])
        self.list_a, self.list_b, self.pair = [1.0, 2.0], [10.0, 20.0], (0, 1)
        self.rows, self.arrays = [[1, 2], [3, 4]], (np.ones(2), np.ones(2))

    def randomize_parameters(self, rng):
        self.n, self.m, *self.ints[:] = rng.choices(INTEGERS, k=4)
        self.x, self.y, *self.floats[:] = rng.choices(FLOATS, k=4)
        self.list_a, self.numpy_x = rng.choices(FLOATS, k=2), np.float64(rng.choice(FLOATS))
        self.flag, *self.flags[:] = rng.choices([False, True], k=3)
        self.bytes[0], self.singles[0] = rng.choice([0, 3, 200]), rng.choice(FLOATS[:9])

    def get_list(self):
        return self.list_a

    def start(self, rng):
        return 0.0


def create_env(bodies):
    """Create an environment whose reward for action ``k`` is ``bodies[k]``: optional statements, then an expression."""
    lines = ["class Generated(ParameterEnv):", "    def evaluate(self, action):"]
    for index, body in enumerate(bodies):
        *statements, expression = body.split("\n")
        lines += [f"        if action == {index}:", *(f"            {each}" for each in statements)]
        lines += [f"            return 1.0 * ({expression})"]
    lines += ["        return 0.0", "    def transition(self, state, action, rng):"]
    lines += ["        return state, self.evaluate(action), False"]
    source, file, namespace = "\n".join(lines), f"<generated {len(linecache.cache)}>", dict(globals())
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return namespace["Generated"]()


def capture_outcome(function, *arguments):
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of overflow, and Python of ``~True``.
        try:
            return function(*arguments)
        except Exception as error:
            return error


def find_mismatch(env, action, allow_type_error, tolerance=1e-12):
    """Return the interpreted and the compiled outcome if they differ, and otherwise None."""
    actual = capture_outcome(lambda: env.step(action)[1])
    if allow_type_error and isinstance(actual, TypeError) and '", line ' in str(actual):
        return None
    expected = capture_outcome(env.evaluate, action)
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        return None if type(actual) is type(expected) else (expected, actual)
    return None if actual == pytest.approx(float(expected), rel=tolerance, abs=0, nan_ok=True) else (expected, actual)


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice(OPERANDS)
    template = rng.choice(TEMPLATES)
    # A compound exponent or shift count could make the interpreter compute an enormous integer.
    if "**" in template or "<<" in template:
        return template.format(generate_expression(rng, depth - 1), rng.choice(["2", "-3", "0.1", "self.x", "62"]))
    return template.format(*(generate_expression(rng, rng.randrange(depth)) for _ in range(2)))


def compile_expressions(expressions):
    """Compile in one batch, after removing the expressions that are rejected with their line."""
    while True:
        env = create_env(expressions)
        try:
            env.reset()
        except TypeError as error:
            rejected = [each for each in expressions if f"return 1.0 * ({each})" in str(error)]
            assert rejected, error
            expressions = [each for each in expressions if each not in rejected]
        else:
            return env, expressions


@pytest.mark.parametrize("seed", [0])
def test_generated_expressions_agree_with_the_interpreter(seed):
    rng, expressions = random.Random(seed), []
    while len(expressions) < 50:
        expression = generate_expression(rng, 2)
        outcome = capture_outcome(eval, expression, globals(), {"self": ParameterEnv()})
        if "self" in expression and not isinstance(outcome, TypeError):
            expressions.append(expression)
    env, expressions = compile_expressions(expressions)
    assert len(expressions) >= 40
    mismatches = {}
    for _ in range(60):
        env.randomize_parameters(rng)
        for action, expression in enumerate(expressions):
            # A variable that holds a float32 or a Python float, depending on the path, is a float64.
            is_widened = "single" in expression and any(name in expression for name in ("min(", "max(", "divide("))
            if mismatch := find_mismatch(env, action, True, tolerance=1e-6 if is_widened else 1e-12):
                mismatches[expression] = mismatch
    assert not mismatches, "\n".join(map(str, mismatches.items()))


def test_known_numba_differences_match_interpreter():
    bodies = [
        *("10 ** -self.n", "7 // self.m", "7 % self.m", "self.x / self.y", "self.y ** -1", "10.0 ** (400 * self.n)"),
        *("self.ints[0] // self.m", "self.x / self.numpy_x", "self.x // self.numpy_x", "self.x % self.numpy_x"),
        *("self.flag + self.flag", "self.flags[0] + self.flags[1]", "~self.flag", "~self.flags[0]", "-self.flag"),
        *("((self.flags + self.flags) * 1.0)[0]", "(self.bytes + 100)[0]", "self.bytes[0] + self.bytes[1]"),
        *(
            "self.singles[0] == 0.1",
            "self.single * 3",
            "(self.singles * 0.1 * 0.3)[0]",
            "(self.ints * self.singles)[0]",
        ),
        *("int(self.floats[1])", "math.sqrt(self.x)", "math.log(self.y)", "math.exp(1e3 - self.x)"),
        *("round(self.x)", "round(0.15 + self.y, 1)", "round(0.15 + self.numpy_x, 1)", "round(250 + self.y, -2)"),
        *("max(self.floats[1], 1.0)", "max(1.0, self.floats[1])", "min(self.floats)", "max(self.floats[::-1])"),
        *("self.list_a[-1]", "self.list_a[-3]", "[1, 2][self.n]", "(1, 2)[-1 - self.n]", "self.floats[self.ints][0]"),
        *("2.0 in self.list_a", "(self.list_a + self.floats)[0]", "(np.asarray(self.list_a) * 3)[1]"),
        *("(self.arrays[0] * 3)[1]", "self.rows[1][0] / self.m", "sum(self.list_a)", "len(self.list_a[1:])"),
        *("self.static_add(self.n, 1)", "sum([1 / k for k in range(self.n)])"),
        *("(self.floats // 0.1)[0]", "self.floats[0] // 0.1", "(self.floats % 0.1)[0]", "(self.ints // self.m)[0]"),
        "values = np.ones(2)\nvalues //= 0.1\nvalues[0]",
        "values = np.ones(4)\nvalues[1:] += values[:-1]\nvalues[3]",
        "values = np.ones((2, 2))\nview = values.reshape(2, 2).T\nvalues += view\nvalues[1, 0]",
        "values = np.ones((3, 2))\nvalues += self.floats\nvalues[2, 0]",
        "values = np.ones(3)\nvalues += self.floats\nvalues[0]",
        "max(self.list_a[:0])",
        "if self.m: value = 1.0\nvalue",
        "for k in range(self.n): last = k\nlast",
    ]
    env = create_env(bodies)
    env.reset()
    mismatches = {body: find_mismatch(env, action, allow_type_error=False) for action, body in enumerate(bodies)}
    assert not any(mismatches.values()), "\n".join(str(each) for each in mismatches.items() if each[1])


def test_unrepresentable_results_raise_with_the_line():
    bodies = [
        *("self.n ** 70", "self.n * 2**62", "self.n ** (self.m - 1)", "self.n << 63", "self.n >> 64", "self.x ** 0.5"),
        *("int(self.x * 1e30)", "self.bytes[0] + 150 * self.n", "sum(self.bytes)", "(self.ints ** -self.n)[0]"),
    ]
    env = create_env(bodies)
    env.reset()
    for action, body in enumerate(bodies):
        with pytest.raises(TypeError, match=r'File ".*", line \d+') as caught:
            env.step(action)
        assert body in str(caught.value)


@pytest.mark.parametrize(
    "expression, line",
    [
        ("(self.list_a + self.list_b)[1]", None),
        ("(self.list_a * 3)[1]", None),
        ("len(self.pair * 2)", None),
        ("np.all(self.list_a == self.list_b)", None),
        ("len(self.rows[0] + self.rows[1])", None),
        ("len(self.list_a[1:] + self.list_a[:1])", None),
        ("len(self.get_list() * 2)", None),
        ("np.sum(np.eye(2)[self.pair])", None),
        ("self.flags[0] - self.flags[1]", None),
        ("self.singles[0] in self.list_a", None),
        ("len(add(self.list_a, self.list_b))", "return left + right"),
        ("len(self.static_add(self.list_a, self.list_b))", "return left + right"),
        ("add(self.flag, self.flag)", "return left + right"),
    ],
)
def test_incompatible_operations_are_rejected_with_the_line(expression, line):
    with pytest.raises(TypeError, match="Generated cannot be compiled") as caught:
        create_env([expression]).reset()
    assert (line or expression) in str(caught.value)


def test_changing_parameter_type_changes_semantics():
    env = create_env(["1 / self.y + (self.floats * 2)[0]"])
    env.reset()
    with pytest.raises(ZeroDivisionError):
        env.step(0)
    env.y = np.float64(0)
    assert env.step(0)[1] == math.inf
    env.floats = [1.0, 2.0]
    with pytest.raises(TypeError, match="list or tuple"):
        env.step(0)


def test_replacing_helper_code_recompiles(monkeypatch):
    env = create_env(["add(self.n, 4)"])
    env.reset()
    assert env.step(0)[1] == 6
    monkeypatch.setattr(add, "__code__", divide.__code__)
    assert env.step(0)[1] == 0.5


def test_rule_has_python_semantics_and_detects_changed_constant():
    base = 10

    class CountingRule(Rule):
        level: int = 2
        scale: float = 0.0

        def learn(self, config, transition):
            self.scale = base**-self.level + 7 // self.level

    class CountingAlgorithm(PolicyGradient):
        rule_class = CountingRule

    model = CountingAlgorithm("LinearPolicy", "sb3_pg/CartPole-v1").learn(1)
    assert model.rule.scale == pytest.approx(3.01)
    model.rule.level = 0
    with pytest.raises(ZeroDivisionError, match=r"7 // self\.level"):
        model.learn(1)
    base = 2
    with pytest.raises(TypeError, match="base has changed since CountingRule was compiled"):
        CountingAlgorithm("LinearPolicy", "sb3_pg/CartPole-v1").learn(1)


def test_threads_share_one_compiled_class():
    env_class, barrier = type(create_env(["self.static_add(self.x, 4.0)"])), Barrier(4)

    def run_step(_):
        env = env_class()
        barrier.wait(timeout=60)
        env.reset()
        return env.step(0)[1], type(env.compiled_dynamics())

    with ThreadPoolExecutor(4) as executor:
        results = set(executor.map(run_step, range(4)))
    assert len(results) == 1 and results.pop()[0] == 1.5


class MixedPrecisionEnv(CompiledEnv):
    """Uses a scaled float32 array where Numba needs a float64 one."""

    observation_space = action_space = spaces.Box(-1, 1, (2,))
    matrix = np.array([[1.0, 2.0], [3.0, 4.0]])

    def start(self, rng):
        return np.array([0.3, 0.7])

    def transition(self, state, action, rng):
        force = state * 2.0
        if state[0] > 0:
            force = self.action_space.high * 0.1
        reward = (self.matrix @ (self.action_space.high * 0.5))[0] + np.dot(state, self.action_space.high / 3.0)
        return state, reward + force[0], False


def test_float32_array_is_widened_for_matrix_products_and_branches():
    env = MixedPrecisionEnv()
    env.reset(seed=0)
    assert env.step(np.zeros(2, np.float32))[1] == pytest.approx(1.5 + 1 / 3 + 0.1, rel=1e-6)
