import pytest

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.loading import load_job


@pytest.fixture
def load_job_text(tmp_path):
    """Return a function that writes its text to `tmp_path / "job.yaml"`, and loads that with its overrides."""

    def write_and_load(text, *overrides):
        path = tmp_path / "job.yaml"
        path.write_text(text)
        return load_job(path, overrides).resolve(read_initial_model_settings)

    return write_and_load
