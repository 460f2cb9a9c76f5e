#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that the crates embed. Needs no GPU and no CUDA toolkit:

    pip install 'nvidia-cuda-nvrtc-cu12==12.8.93' 'nvidia-cuda-nvcc-cu12==12.8.93'
    scripts/build-ptx.py            # rewrite the .ptx files
    scripts/build-ptx.py --check    # fail if one is out of date

Either way, ptxas must assemble each for sm_80 and sm_90 without spills.
"""

import argparse
import ctypes
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED_HEADERS = ROOT / "profiler/src/gpu/kernels"
# Each with the oldest compute capability that it serves.
SOURCES = {
    SHARED_HEADERS / "timer.cu": 70,
    ROOT / "algos/src/cuda/kernels/collectives.cu": 80,
    ROOT / "algos/tests/cuda/kernels.cu": 70,
}
# Without --fmad=false, a product followed by a sum could round differently from the host's.
OPTIONS = ["--std=c++17", "--fmad=false"]
ARCHITECTURES = ["sm_80", "sm_90"]


def wheel_file(package: str, path: str) -> str:
    """The path of a file in one of NVIDIA's 12.8 wheels."""
    try:
        wheel = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"{package} is not installed: pip install '{package}==12.8.93'")
    if not wheel.version.startswith("12.8."):
        sys.exit(f"{package} is {wheel.version}: the embedded PTX is built with 12.8")
    return str(wheel.locate_file(path))


def load_nvrtc() -> ctypes.CDLL:
    folder = wheel_file("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib")
    # NVRTC opens this one by name, and the wheel's folder is not on the loader's path.
    ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.12.8")
    return ctypes.CDLL(f"{folder}/libnvrtc.so.12")


def program_text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path) -> str:
    program = ctypes.c_void_p()
    name = source.name.encode()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None):
        sys.exit(f"{source}: NVRTC could not read it")
    target = f"--gpu-architecture=compute_{SOURCES[source]}"
    options = [*OPTIONS, target, f"-I{source.parent}", f"-I{SHARED_HEADERS}"]
    argv = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), argv)
    log = program_text(nvrtc, program, "ProgramLog")
    log = re.sub(r"nvrtc: warning: Architectures prior to .*", "", log).strip()
    if failed or log:
        sys.exit(f"{source}:\n{log}")
    return for_cuda_12_0(program_text(nvrtc, program, "PTX"))


def for_cuda_12_0(ptx: str) -> str:
    """A driver refuses PTX newer than itself. Ours needs no more than 8.0, as ptxas confirms."""
    without_hints = re.sub(r'\s*\.pragma "used_bytes_mask \d+";', "", ptx)
    return without_hints.replace("\n.version 8.7\n", "\n.version 8.0\n")


def assemble(ptx: Path, architecture: str) -> str:
    """Returns a summary of the resources used. Exits on an error or a spill."""
    ptxas = wheel_file("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "-v", "--warning-as-error", f"-arch={architecture}", str(ptx), "-o", "/dev/null"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
    if done.returncode or not local or any(int(count) for count in local):
        sys.exit(f"{ptx} must assemble for {architecture} without spills or a stack:\n{done.stderr}")
    registers = max(int(count) for count in re.findall(r"Used (\d+) registers", done.stderr))
    return f"{architecture}: {registers} registers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if the PTX is stale")
    check = parser.parse_args().check
    nvrtc = load_nvrtc()
    for source in SOURCES:
        ptx, text = source.with_suffix(".ptx"), compile_to_ptx(nvrtc, source)
        name = ptx.relative_to(ROOT)
        if not check:
            ptx.write_text(text)
        elif not ptx.exists() or ptx.read_text() != text:
            sys.exit(f"{name} is out of date: run scripts/build-ptx.py")
        print(f"{name}: {', '.join(assemble(ptx, architecture) for architecture in ARCHITECTURES)}")


if __name__ == "__main__":
    main()
