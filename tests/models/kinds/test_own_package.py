"""The example package of docs/extending.md, installed as a user would install it."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import panurge_models
from panurge_models.errors import InputError
from panurge_models.inference.model import _resolve_decode_settings
from panurge_models.settings import DecodeSettings, ModelSettings
from panurge_models.writing.settings import WritingSettings
from tests.support.recipes import ROOT

# Entry points are read when Panurge is imported, so this runs in its own process. It prints the test WER.
LIFECYCLE_SCRIPT = """
import runpy
import shutil
import sys
from pathlib import Path

import panurge_example.head  # before Panurge, as a user's own tests would import it
from tests.support import faults
from tests.support.outputs import decode_test_split, read_stored_hypotheses
from tests.support.steno import pull_model
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

if __name__ == "__main__":
    directory, corpus = map(Path, sys.argv[1:])
    sys.argv[1:] = [str(directory / "encoder")]
    runpy.run_module("panurge_example.encoder", run_name="__main__")
    job = LocalJob(directory, corpus, {"name": "own"})
    shutil.copy(directory / "example/job.yaml", job.path)
    overrides = [f"data.corpus={corpus}", f"storage={job.storage}", "train.precision=fp32"]
    assert KILLED_EXIT_CODE in job.run(*overrides, worker_setup=faults.kill_before_update(70))
    assert [trial.state for trial in job.make_plan(*overrides).trials.values()] == ["resumed"]
    job.run(*overrides)
    assert decode_test_split(pull_model(job, directory / "model"), corpus) == read_stored_hypotheses(job)
    print(job.read_report().trials[0].test)
"""


@pytest.mark.slow
def test_kind_and_encoder_of_another_package_train_resume_and_are_pulled(tmp_path, tones):
    example = shutil.copytree(ROOT / "examples/own_package", tmp_path / "example")
    site_directory = tmp_path / "site"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, example], check=True)
    script = tmp_path / "lifecycle.py"
    script.write_text(LIFECYCLE_SCRIPT)
    import_paths = [site_directory, ROOT, ROOT / "platform", ROOT / "models"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))}

    result = subprocess.run([sys.executable, script, tmp_path, tones], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    test_wer = float(result.stdout.split()[-1])
    assert test_wer < 25
    with pytest.raises(InputError, match="model kind gru_ctc is not installed"):
        panurge_models.load(tmp_path / "model")


@pytest.mark.parametrize("settings_class", [ModelSettings, WritingSettings])
def test_kind_takes_no_language_model_by_default_and_keeps_its_beam_size(settings_class):
    settings = settings_class(kind="mine", encoder="log-mel")
    config = SimpleNamespace(settings=settings, decode=DecodeSettings(beam_size=8))
    assert _resolve_decode_settings(config, None).beam_size == 8
    with pytest.raises(InputError, match="a mine takes no language model"):
        _resolve_decode_settings(config, ROOT)
