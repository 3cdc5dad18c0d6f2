"""Reproduce the published figures with sb3_pg's algorithms. Finished runs are cached, so a second call resumes."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

#: The number of runs per curve: by default, and with --quick.
RUN_COUNTS = {"corridor": (1000, 100), "bandit": (5, 2), "control": (30, 2)}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=RUN_COUNTS, default=list(RUN_COUNTS), help="the experiments to run"
    )
    run_count_group = parser.add_mutually_exclusive_group()
    run_count_group.add_argument("--quick", action="store_true", help="fewer runs, and no sweep of the control rates")
    run_count_group.add_argument("--runs", type=int, help="the number of runs per curve")
    parser.add_argument(
        "--out", type=Path, default=Path("logs/published"), help="the output directory (default: %(default)s)"
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="processes (default: one per core)")
    args = parser.parse_args(argv)
    if args.runs is not None and args.runs < 2:
        parser.error(f"--runs must be at least 2 to compute a standard error, got {args.runs}")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a directory, got {args.out}: {error}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Read when torch is imported, here and in each worker.
    from published.runner import CachedJobRunner

    pool = ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) if args.workers > 1 else None
    runner = CachedJobRunner(args.out / "runs", pool, args.quick)
    try:
        for name in args.only:
            run_count = args.runs or RUN_COUNTS[name][args.quick]
            figure, tables = import_module(f"published.{name}").reproduce_figure(runner, run_count)
            figure.savefig(args.out / f"{name}.png", dpi=130)
            (args.out / f"{name}.md").write_text(tables, encoding="utf-8")
            print(f"\n{tables}\nSaved {args.out / name}.png", flush=True)
    except KeyboardInterrupt:
        raise SystemExit("\nInterrupted. Finished runs are saved; run the same command to resume.") from None
    finally:
        if pool is not None:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
