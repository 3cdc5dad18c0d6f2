"""The arguments that ``sb3-pg explain`` and ``sb3-pg export`` share."""

import argparse


def make_model_parser(command: str, description: str) -> argparse.ArgumentParser:
    """Return a parser with the arguments that select a saved model and its ``VecNormalize``."""
    parser = argparse.ArgumentParser(f"sb3-pg {command}", description=description)
    parser.add_argument("model", metavar="MODEL.zip", help="a saved model, standalone or in a Zoo run directory")
    vec_normalize_group = parser.add_mutually_exclusive_group()
    vec_normalize_group.add_argument(
        "--vec-normalize", metavar="FILE.pkl", help="the model's VecNormalize (default: the one saved with it)"
    )
    vec_normalize_group.add_argument(
        "--no-vec-normalize", dest="vec_normalize", action="store_const", const=False, help="omit VecNormalize"
    )
    return parser
