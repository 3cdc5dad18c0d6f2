"""The build hook that compiles the kernels for a wheel or an editable installation."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNEL_DIRECTORY = "sb3_pg/kernel_cache"


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The source tree may hold kernels for other CPUs and of user code, so a wheel gets a new directory.
        self.temporary_directory = tempfile.TemporaryDirectory(prefix="sb3_pg-kernels-")
        is_editable = version == "editable"
        directory = Path(self.root, KERNEL_DIRECTORY) if is_editable else Path(self.temporary_directory.name)
        process = subprocess.run([sys.executable, "-m", "sb3_pg.precompile.build", str(directory)], cwd=self.root)
        if process.returncode:
            self.app.display_warning(
                f"Compiling the kernels failed with exit code {process.returncode}. They will be compiled at run time."
            )
        elif not is_editable:
            build_data["force_include"][str(directory)] = KERNEL_DIRECTORY
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.temporary_directory.cleanup()
