"""``sb3-pg precompile``: compile every stock kernel for this machine's CPU."""

import argparse


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(
        prog="sb3-pg precompile",
        description="Compile every stock kernel for this CPU, on all cores. Later runs prefer the result to the "
        "portable kernels of the installation. NUMBA_CACHE_DIR selects the directory.",
    ).parse_args(argv)
    from sb3_pg.jit.caching import storage
    from sb3_pg.precompile.build import compile_manifest

    if (directory := storage.find_writable_directory()) is None:
        directories = " or ".join(map(str, storage.list_directories()))
        raise OSError(f"Cannot write to {directories}. Set NUMBA_CACHE_DIR to a writable directory")
    compile_manifest(directory)
    print(f"The kernels are in {directory}")
