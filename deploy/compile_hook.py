"""Builds the allocator's hot path into the wheel as C extensions, with mypyc.

Only `make compiled` turns it on. The wheel keeps the sources, and Python prefers the
extension beside each. `pyproject.toml` lists the modules.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# `mypycify` gives setuptools its extensions. Floats must round as they do in Python.
_SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

extensions = mypycify(sys.argv[1:], opt_level="2", debug_level="0", group_name="slotbus.hot_path")
for extension in extensions:
    extension.extra_compile_args.append("-ffp-contract=off")
setup(ext_modules=extensions, packages=[], script_args=["--quiet", "build_ext", "--inplace"])
"""
_MYPY_SETTINGS = """
[mypy]
explicit_package_bases = True
follow_imports = silent
ignore_missing_imports = True
plugins = pydantic.mypy
"""


class CompileHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="slotbus-compile-"))
        for package in self.build_config.packages:
            shutil.copytree(Path(self.root, package), self._folder / "slotbus", dirs_exist_ok=True)
        self._compile([f"slotbus/{name.replace('.', '/')}.py" for name in self.config["modules"]])
        for extension in self._folder.glob("slotbus/**/*.so"):
            build_data["force_include"][str(extension)] = str(extension.relative_to(self._folder))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)

    def _compile(self, sources: list[str]) -> None:
        (self._folder / "mypy.ini").write_text(_MYPY_SETTINGS)
        done = subprocess.run(
            [sys.executable, "-c", _SETUP, *sources],
            cwd=self._folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        # mypyc warns where it departs from Python, as when it runs a lazy generator at once.
        if done.returncode or re.search(r"\.py:\d+: warning:", done.stdout):
            shutil.rmtree(self._folder)
            sys.exit(
                f"{done.stdout}\nThe hot path did not compile as it is written. It needs a C "
                "compiler and Python's headers (on Debian: gcc, libc6-dev and python3-dev)."
            )
