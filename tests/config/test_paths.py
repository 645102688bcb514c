import unicodedata

import pytest

from tests.support.recipes import TRANSLATOR_JOB


@pytest.fixture
def base_directory(tmp_path):
    """A directory with a `base.yaml` whose corpus and store are relative paths."""
    directory = tmp_path / "lab"
    (directory / "talks").mkdir(parents=True)
    (directory / "base.yaml").write_text(TRANSLATOR_JOB.replace("corpus: .", "corpus: talks") + "storage: runs")
    return directory


def test_relative_path_starts_from_the_file_that_contains_it(load_job_text, base_directory):
    job = load_job_text("extends: lab/base.yaml").job
    assert job.data.corpus == str(base_directory / "talks")
    assert job.storage == str(base_directory / "runs")


def test_relative_path_in_an_override_starts_from_the_working_directory(load_job_text, base_directory, monkeypatch):
    monkeypatch.chdir(base_directory / "talks")
    job = load_job_text("extends: lab/base.yaml", "storage=runs").job
    assert job.storage == str(base_directory / "talks/runs")


def test_decomposed_accents_match_a_directory_with_composed_ones(tmp_path, load_job_text):
    (tmp_path / "données").mkdir()
    text = unicodedata.normalize("NFD", TRANSLATOR_JOB.replace("corpus: .", "corpus: données"))
    assert load_job_text(text).job.data.corpus == str(tmp_path / "données")
