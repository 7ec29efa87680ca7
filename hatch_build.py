"""Compiles the request path with mypyc when a wheel is built. The same source also runs uncompiled.

An editable install is never compiled. Without a working C compiler the wheel is built without the compiled
modules, unless LLMPROXY_COMPILE=1 insists on them. LLMPROXY_COMPILE=0 does not try.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The build has none of the dependencies, so their types are unknown to it. `make lint` checks those.
_SETUP = """
from mypyc.build import mypycify
from setuptools import setup

flags = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
modules = mypycify(flags + {sources!r}, opt_level="2", debug_level="0", multi_file=True, group_name={group!r})
modules[0].include_dirs.append("build/llmproxy")  # mypyc looks for a dotted group's headers one folder up.
setup(packages=[], ext_modules=modules, script_args=["-q", "build_ext", "--build-lib=compiled"])
"""
_GROUP = "llmproxy._compiled"  # This is the library with the code of all compiled modules.


class CompileHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        choice = os.environ.get("LLMPROXY_COMPILE")
        if version == "editable" or choice == "0":
            return
        scratch = Path(self._scratch.name)
        shutil.copytree(Path(self.root, "llmproxy"), scratch / "llmproxy")
        script = _SETUP.format(sources=self._sources(), group=_GROUP)
        if subprocess.run([sys.executable, "-c", script], cwd=scratch, check=False).returncode:
            if choice == "1":
                raise RuntimeError("llmproxy could not be compiled, and LLMPROXY_COMPILE=1 requires that")
            self.app.display_warning("llmproxy could not be compiled, so requests will take more CPU.")
            return
        for library in (scratch / "compiled").rglob("*.so"):
            build_data["force_include"][str(library)] = library.relative_to(scratch / "compiled").as_posix()
        build_data.update(infer_tag=True, pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _sources(self) -> list[str]:
        packages: dict[str, list[str]] = self.config["compile"]
        return [f"llmproxy/{package}/{name}.py" for package, names in packages.items() for name in names]
