"""scripts/setup, on a Python that Ray has no build for, and on each kind of GPU host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NVIDIA_SMI_STUB = """#!/bin/sh
case $1 in *driver_version) echo $DRIVER ;; *) printf '%s\\n' $CAPABILITIES ;; esac
"""
# Records the torch build that pip is asked for. A bare pin gives the default build, unless one is installed.
PYTHON_STUB = """#!/bin/bash
case "$*" in
  *"pip show torch") [[ -s torch ]] && echo "Version: $(<torch)" ;;
  *"pip uninstall"*) : >torch ;;
  *"pip install"*torch==*) [[ -z $IS_OFFLINE ]] && echo "${*: -1}" | sed 's/torch==//' >torch ;;
  *"pip install"*--editable*)
    pin=$(sed -n 's/^torch==//p' .venv/constraints.txt)
    grep -qs "^$pin" torch || echo "$pin" >torch ;;
esac
"""


@pytest.mark.parametrize(("has_venv", "message"), [(False, "needs Python 3.99"), (True, "Remove it")])
def test_unsupported_python_is_rejected_and_nothing_is_written(tmp_path, has_venv, message):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name, text in {".python-version": "3.99\n", "pyproject.toml": "", "constraints.txt": ""}.items():
        (tmp_path / name).write_text(text)
    bin_directory = tmp_path / (".venv/bin" if has_venv else "bin")
    bin_directory.mkdir(parents=True)
    for name in ("python", "pip"):
        (bin_directory / name).symlink_to(sys.executable)
    original_paths = set(tmp_path.rglob("*"))
    variables = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run([tmp_path / "scripts/setup"], env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr
    assert set(tmp_path.rglob("*")) == original_paths


@pytest.fixture
def run_setup(tmp_path):
    """Return a function that runs scripts/setup with a fake pip, and returns the installed torch or else the error."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, text in {".python-version": "3.14\n", "pyproject.toml": "", "constraints.txt": "torch==2.16.0\n"}.items():
        (tmp_path / name).write_text(text)
    for name, text in {"python": PYTHON_STUB, "pip": "", "nvidia-smi": NVIDIA_SMI_STUB}.items():
        (tmp_path / ".venv/bin" / name).write_text(text)
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def run(driver="", capabilities="", **variables):
        variables |= {"DRIVER": driver, "CAPABILITIES": capabilities, "PATH": f"{tmp_path}/.venv/bin:{os.defpath}"}
        result = subprocess.run([tmp_path / "scripts/setup"], env=variables, capture_output=True, text=True)
        assert result.returncode in (0, 2), result.stderr
        return result.stderr if result.returncode else (tmp_path / "torch").read_text().strip()

    return run


@pytest.mark.parametrize(
    ("driver", "capabilities", "expected"),
    [
        ("", "", "2.16.0+cpu"),
        ("580.65.06", "9.0 12.0", "2.16.0"),
        ("580.65.06", "9.0 7.0", "2.14.1+cu126"),
        ("570.133.20", "9.0", "2.14.1+cu126"),
    ],
)
def test_torch_build_matches_the_gpus_and_their_driver(run_setup, driver, capabilities, expected):
    assert run_setup(driver, capabilities) == expected


def test_setup_fails_if_it_has_no_torch_build_for_the_driver(run_setup):
    assert "driver 470.256.02 is too old" in run_setup("470.256.02")
    assert "Blackwell needs 580" in run_setup("570.133.20", "10.0")
    assert "need torch==2.14.1+cu126" in run_setup("570.133.20", "9.0", IS_OFFLINE="1")


def test_torch_build_follows_the_driver_and_is_kept_on_a_login_node(run_setup):
    assert run_setup() == "2.16.0+cpu"
    assert run_setup("580.65.06", "9.0") == "2.16.0"
    assert run_setup(TORCH_BUILD="cu126") == "2.14.1+cu126"
    assert run_setup() == "2.14.1+cu126"
