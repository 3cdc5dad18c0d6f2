"""Argument parsing for ``sb3-pg explain``."""

import argparse
import ast
import contextlib
from typing import Any

import yaml

from sb3_pg.cli.model_arguments import make_model_parser


def _parse_env_kwarg(text: str) -> tuple[str, Any]:
    """Parse ``NAME:VALUE``. The value is a Python literal, as for ``train``, or else YAML, which needs no quotes."""
    name, separator, value = text.partition(":")
    try:
        if separator:
            return name, ast.literal_eval(value)
    except ValueError, SyntaxError:
        with contextlib.suppress(yaml.YAMLError):
            return name, yaml.safe_load(value)
    raise argparse.ArgumentTypeError(f"expected NAME:VALUE, got {text!r}")


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = make_model_parser("explain", "Print a linear policy's gains. Plot any policy, or one episode of it.")
    add_argument = parser.add_argument
    add_argument("--out", "-o", metavar="FILE", help="plot the policy and its value to a .png, .pdf or .svg file")
    add_argument("--episode", metavar="FILE", help="plot one episode against time to a .png, .pdf or .svg file")
    add_argument("--env", metavar="ID", help="the environment to run: an id, or MODULE:ID (default: the model's)")
    add_argument(
        "--env-kwargs", nargs="+", type=_parse_env_kwarg, default=[], metavar="NAME:VALUE", help="arguments of --env"
    )
    add_argument("--seed", type=int, default=0, help="the seed of the episode (default: 0)")
    add_argument("--observation-names", nargs="+", metavar="NAME", help="one for each column of the raw observation")
    add_argument("--action-names", nargs="+", metavar="NAME", help="one for each action component or discrete action")
    add_argument("--dims", nargs="+", type=int, metavar="I", help="one or two columns to vary (default: 0 1)")
    add_argument("--at", nargs="+", type=float, metavar="X", help="the observation that sets the other columns")
    add_argument("--ranges", nargs="+", type=float, metavar="X", help="a lower and an upper limit for each of --dims")
    args = parser.parse_args(argv)
    if args.out is None and (args.dims or args.at or args.ranges):
        parser.error("--dims, --at and --ranges require --out")
    if args.env and args.out is None and args.episode is None:
        parser.error("--env requires --out or --episode")
    if args.env_kwargs and not args.env:
        parser.error("--env-kwargs requires --env")
    return args


def main(argv: list[str]) -> None:
    """Print a linear policy's gains, or plot any policy.

    :param argv: The arguments after ``sb3-pg explain``.
    """
    args = _parse_arguments(argv)

    # Imported after parsing, so that --help does not import torch.
    from sb3_pg.analysis.explain import explain_model

    explain_model(
        args.model,
        vec_normalize=args.vec_normalize,
        policy_plot_path=args.out,
        episode_plot_path=args.episode,
        env_id=args.env,
        env_kwargs=dict(args.env_kwargs),
        seed=args.seed,
        observation_names=args.observation_names,
        action_names=args.action_names,
        dims=args.dims,
        at=args.at,
        ranges=args.ranges,
    )
