"""Puts what `cargo build --release` makes into the wheel, as `collscope/lib`.

With PREBUILT_COLLSCOPE set to a folder that such a build has filled, Cargo is not run.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BINARIES = ("collscope", "libcollscope.so", "libcollscope_mpi.so")
FOLDERS = ("include", "pkgconfig", "cmake")


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError(
                "no editable install: use target/release/collscope and PYTHONPATH=target/release/python"
            )
        prebuilt = os.environ.get("PREBUILT_COLLSCOPE")
        built = Path(prebuilt).resolve() if prebuilt else build(self.root)
        for name in BINARIES + FOLDERS:
            build_data["force_include"][str(built / name)] = f"collscope/lib/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag([built / name for name in BINARIES])}"


def build(root: str) -> Path:
    if shutil.which("cargo") is None:
        raise RuntimeError("building collscope needs Rust (https://rustup.rs); its wheel does not")
    command = [
        "cargo",
        "build",
        "--release",
        "--locked",
        "--message-format=json-render-diagnostics",
    ]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    programs = [Path(json.loads(line).get("executable") or "") for line in output.splitlines()]
    return next(program.parent for program in programs if program.name == "collscope")


def platform_tag(binaries: list[Path]) -> str:
    """The oldest manylinux on which they all load."""
    minors = [minor for binary in binaries for minor in glibc_minors(binary)]
    if not minors:
        return f"linux_{platform.machine()}"
    return f"manylinux_2_{max(17, *minors)}_{platform.machine()}"


def glibc_minors(binary: Path) -> list[int]:
    with binary.open("rb") as file:
        needs = ELFFile(file).get_section_by_name(".gnu.version_r")
        if not isinstance(needs, GNUVerNeedSection):
            return []
        names = [version.name for _, versions in needs.iter_versions() for version in versions]
    return [int(name.split(".")[1]) for name in names if name.startswith("GLIBC_2.")]
