"""Argument parsing for ``sb3-pg export``."""

from sb3_pg.cli.model_arguments import make_model_parser


def main(argv: list[str]) -> None:
    """Write a saved policy as a NumPy or ONNX file.

    :param argv: The arguments after ``sb3-pg export``.
    """
    parser = make_model_parser("export", "Write a policy as a file that takes raw observations and needs no sb3_pg.")
    parser.add_argument("--out", "-o", required=True, metavar="FILE", help="a .py (NumPy only) or an .onnx file")
    args = parser.parse_args(argv)

    # Imported after parsing, so that --help does not import torch.
    from sb3_pg.export.api import export_policy

    print(f"Wrote {export_policy(args.model, args.out, vec_normalize=args.vec_normalize)}")
