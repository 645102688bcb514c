"""Installs KenLM and pyctcdecode into this Python environment. A plain `pip install` fails for both on this Python."""

import asyncio
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from panurge.lm.kenlm_tools import INSTALL_DIRECTORY, PROGRAM_NAMES, ProgramError, run_program
from panurge_models.errors import InputError

_KENLM_REQUIREMENT = "kenlm==0.3.0 --hash=sha256:c4628bb9fb63c8a6f9240035b8b037385cfc404cb72e933cf48878291edac1e8"
# Installed with --no-deps: it requires NumPy 1, which has no build for this Python, but it works with NumPy 2.
_PYCTCDECODE_REQUIREMENT = "pyctcdecode==0.5.0"
# Boost 1.89 removed a component that KenLM requires.
_BUILD_TOOL_SPECS = ["libboost-devel=1.85", "cmake<4", "ninja"]
_PIP = (sys.executable, "-m", "pip")


def install_decoder() -> None:
    """Build and install KenLM's Python module, and install pyctcdecode."""
    with _download_kenlm_source() as source_directory:
        # The bundled C++ comes from an old Cython, and does not compile against Python 3.13 or later.
        (source_directory / "python" / "kenlm.cpp").unlink()
        run_program(sys.executable, "-m", "cython", "--cplus", source_directory / "python" / "kenlm.pyx")
        run_program(*_PIP, "install", "--no-deps", source_directory, _PYCTCDECODE_REQUIREMENT)


def install_programs() -> None:
    """Build KenLM's programs with the system's C++ compiler, and with Boost and CMake from conda-forge."""
    with _download_kenlm_source() as source_directory:
        tools_directory = INSTALL_DIRECTORY / "tools"
        asyncio.run(_install_build_tools(tools_directory))
        cmake_variables = {
            "CMAKE_PREFIX_PATH": tools_directory,
            "CMAKE_MAKE_PROGRAM": tools_directory / "bin" / "ninja",
            "ENABLE_INTERPOLATE": "OFF",
            # The programs only receive uncompressed text, so they need no compression library.
            **{f"CMAKE_DISABLE_FIND_PACKAGE_{library}": "ON" for library in ("ZLIB", "BZip2", "LibLZMA")},
        }
        definitions = [f"-D{name}={value}" for name, value in cmake_variables.items()]
        cmake = tools_directory / "bin" / "cmake"
        build_directory = source_directory / "build"
        run_program(cmake, "-G", "Ninja", "-S", source_directory, "-B", build_directory, *definitions)
        run_program(cmake, "--build", build_directory, "--target", *PROGRAM_NAMES)

        (INSTALL_DIRECTORY / "bin").mkdir(exist_ok=True)
        # Copy and then rename, so that an interrupted installation leaves no truncated program.
        temporary_path = INSTALL_DIRECTORY / "partial"
        for name in PROGRAM_NAMES:
            shutil.copy(build_directory / "bin" / name, temporary_path)
            temporary_path.replace(INSTALL_DIRECTORY / "bin" / name)


def _check_build_environment() -> None:
    if not all(map(find_spec, ("Cython", "pip", "pygtrie", "rattler"))):
        raise InputError("Building KenLM needs Panurge's `lm` extra. Run `scripts/setup lm` in the checkout.")
    if not shutil.which("c++"):
        raise InputError("Building KenLM needs a C++ compiler. On Debian, install g++.")
    if not os.access(sys.prefix, os.W_OK):
        raise InputError(f"{sys.prefix} is not writable. Install Panurge in a virtual environment.")


@contextmanager
def _download_kenlm_source() -> Iterator[Path]:
    """Download and unpack KenLM's source distribution, and yield its temporary directory."""
    _check_build_environment()
    with tempfile.TemporaryDirectory(prefix="panurge-") as directory_name:
        directory = Path(directory_name)
        requirements_path = directory / "requirements.txt"
        requirements_path.write_text(_KENLM_REQUIREMENT)
        run_program(*_PIP, "download", "--no-deps", "--no-binary", "kenlm", "-r", requirements_path, "-d", directory)
        with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
            archive.extractall(directory, filter="data")
        yield next(directory.glob("kenlm-*/"))


async def _install_build_tools(directory: Path) -> None:
    import rattler

    try:
        virtual_packages = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], _BUILD_TOOL_SPECS, virtual_packages=virtual_packages)
        await rattler.install(packages, directory, show_progress=False)
    except Exception as error:  # rattler's errors have no common base class
        raise ProgramError(f"Failed to install Boost and CMake from conda-forge: {error}") from error
