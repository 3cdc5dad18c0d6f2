"""
The cost of each algorithm on an inventory task with a discrete supplier and a continuous quantity, relative to the
best (s, S) rule. The algorithms use the plain constructor.

    python benchmarks/inventory.py
    python benchmarks/inventory.py NPG --seeds 0 1 2
"""

import time
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from common import ResultStore, create_argument_parser, limit_to_one_thread, print_table
from gymnasium import spaces

from sb3_pg import NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import mean_return

ALGORITHMS = {algorithm.__name__: algorithm for algorithm in (REINFORCE, ActorCritic, NPG)}
RESULTS = ResultStore("inventory", ["algorithm", "seed"])
TOTAL_TIMESTEPS = 500_000
#: The evaluation episodes have the same initial stock and demand for every controller.
EVAL_EPISODE_COUNT, FIRST_EVAL_SEED = 200, 10_000
SEARCH_EPISODE_COUNT = 500

#: The values of the supplier. A wholesale order arrives after the day's demand, and a local one before it.
NO_ORDER, WHOLESALE, LOCAL = range(3)
ORDER_COSTS, UNIT_COSTS = np.array([0.0, 40.0, 10.0]), np.array([0.0, 1.0, 2.0])
HOLDING_COST, LOST_SALE_COST = 0.2, 5.0
CAPACITY, MAX_QUANTITY, MAX_INITIAL_STOCK, DAY_COUNT = 300.0, 150.0, 100.0, 100
#: The shape and the scale of the daily demand's gamma distribution. Its mean is 20, and its standard deviation 8.
DEMAND_PARAMETERS = 6.25, 3.2


def simulate_day(stock: Any, supplier: Any, quantity: Any, demand: Any) -> tuple[Any, Any]:
    """Return the next day's stock and this day's cost. The arguments are scalars, or arrays that broadcast."""
    balance = stock + quantity * (supplier == LOCAL) - demand
    remaining_stock, lost_sales = balance * (balance > 0), -balance * (balance < 0)
    cost = ORDER_COSTS[supplier] + UNIT_COSTS[supplier] * quantity
    cost = cost + HOLDING_COST * remaining_stock + LOST_SALE_COST * lost_sales
    return np.minimum(remaining_stock + quantity * (supplier == WHOLESALE), CAPACITY), cost


class InventoryEnv(gym.Env):
    """One product with lost sales. The observation is the stock, and the reward is the negative of the day's cost."""

    observation_space = spaces.Box(0, CAPACITY, (1,))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, MAX_QUANTITY, (1,))])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock, self.day = self.np_random.uniform(0, MAX_INITIAL_STOCK), 0
        return np.array([self.stock], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        demand = self.np_random.gamma(*DEMAND_PARAMETERS)
        self.stock, cost = simulate_day(float(self.stock), int(action[0]), float(action[1][0]), demand)
        self.day += 1
        return np.array([self.stock], np.float32), -float(cost), False, self.day == DAY_COUNT, {}


class ReorderRule(NamedTuple):
    """The (s, S) rule: when the stock is below s, order S minus the stock from ``supplier``."""

    supplier: int
    reorder_point: float
    target_stock: float

    def __call__(self, stock: Any) -> tuple[Any, Any]:
        return self.supplier * (stock < self.reorder_point), np.clip(self.target_stock - stock, 0, MAX_QUANTITY)


def tune_reorder_rule() -> ReorderRule:
    """Return the cheapest rule over both suppliers, s from 0 to 80 and S up to 200, in steps of 2."""
    rng = np.random.default_rng(0)
    initial_stock = rng.uniform(0, MAX_INITIAL_STOCK, SEARCH_EPISODE_COUNT)
    demands = rng.gamma(*DEMAND_PARAMETERS, (DAY_COUNT, SEARCH_EPISODE_COUNT))

    def compute_total_cost(rule: ReorderRule) -> float:
        stock, total_cost = initial_stock, 0.0
        for demand in demands:
            stock, cost = simulate_day(stock, *rule(stock), demand)
            total_cost += cost.sum()
        return total_cost

    rules = [
        ReorderRule(supplier, reorder_point, target_stock)
        for supplier in (WHOLESALE, LOCAL)
        for reorder_point in range(0, 81, 2)
        for target_stock in range(reorder_point, 201, 2)
    ]
    return min(rules, key=compute_total_cost)


def compute_daily_cost(controller: Any) -> float:
    return -mean_return(controller, InventoryEnv(), EVAL_EPISODE_COUNT, FIRST_EVAL_SEED) / DAY_COUNT


def print_results() -> None:
    (baseline,) = RESULTS.select_rows(algorithm="(s, S)")
    table_rows = [[f"(s, S) = ({baseline['reorder_point']}, {baseline['target_stock']})", baseline["cost"], "", "", ""]]
    for name in ALGORITHMS:
        if costs := [row["cost"] for row in RESULTS.select_rows(algorithm=name)]:
            excess = np.array(costs) / baseline["cost"] - 1
            table_rows.append([name, np.mean(costs), f"{excess.mean():+.1%}", f"{excess.max():+.1%}", len(costs)])
    print_table(["Controller", "Daily cost", "Mean excess", "Worst seed", "Seeds"], table_rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105), help="the training seeds")
    args = parser.parse_args()
    limit_to_one_thread()
    if not args.table:
        if not RESULTS.select_rows(algorithm="(s, S)"):
            rule = tune_reorder_rule()
            RESULTS.add_row({"algorithm": "(s, S)", "seed": 0, **rule._asdict(), "cost": compute_daily_cost(rule)})
        for name in filter(args.filter.search, ALGORITHMS):
            for seed in args.seeds:
                model, start_time = ALGORITHMS[name]("MlpPolicy", InventoryEnv(), seed=seed), time.process_time()
                model.learn(TOTAL_TIMESTEPS)
                budget = {"timesteps": TOTAL_TIMESTEPS, "cpu_seconds": time.process_time() - start_time}
                RESULTS.add_row({"algorithm": name, "seed": seed, **budget, "cost": compute_daily_cost(model)})
    print_results()


if __name__ == "__main__":
    main()
