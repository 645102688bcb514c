"""A second job under a name that the store already has."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from panurge.cli.main import app
from panurge.results.records import read_job
from panurge.runner.registration import record_job, register_trials
from panurge_models.errors import InputError
from tests.support.corpora import add_clip, synthesize_speech
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

CONFLICT_PATTERN = r"tones.yaml:1: .* has a job named tones whose corpus is .*--replace"


@pytest.fixture
def stored_job(tmp_path, corpus):
    """A registered job whose corpus is a copy of `corpus` in `tmp_path / "copy"`."""
    job = LocalJob(tmp_path, shutil.copytree(corpus, tmp_path / "copy"))
    plan = job.make_plan()
    record_job(plan)
    register_trials(plan, "driver")
    return job


@pytest.fixture(params=["with signatures", "without signatures"])
def stored_job_of_any_format(request, stored_job):
    if request.param == "without signatures":
        record = json.loads(stored_job.store.read("jobs/tones.json"))
        del record["corpora"]
        stored_job.store.write("jobs/tones.json", json.dumps(record).encode())
    return stored_job


def test_another_training_corpus_is_rejected(stored_job_of_any_format, corpus, other_corpus):
    with pytest.raises(InputError, match=CONFLICT_PATTERN):
        stored_job_of_any_format.make_plan(f"data.corpus={other_corpus}")
    with pytest.raises(InputError, match=CONFLICT_PATTERN):
        stored_job_of_any_format.make_plan(f"data.corpus={other_corpus}", f"data.dev={corpus}")


def test_edited_moved_or_extended_corpus_is_accepted(stored_job_of_any_format, tmp_path, corpus, other_corpus):
    add_clip(tmp_path / "copy", "train", "added", synthesize_speech(["un"], np.random.default_rng(7)))
    assert stored_job_of_any_format.make_plan().trials
    assert stored_job_of_any_format.make_plan(f"data.corpus={corpus}").trials
    assert stored_job_of_any_format.make_plan(f"data.corpus=[{corpus}, {other_corpus}]").trials


def test_another_corpus_at_the_same_path_is_rejected(stored_job, tmp_path, other_corpus):
    shutil.rmtree(tmp_path / "copy")
    shutil.copytree(other_corpus, tmp_path / "copy")
    with pytest.raises(InputError, match="with other audio"):
        stored_job.make_plan()


def test_only_the_first_of_two_concurrent_jobs_gets_the_name(tmp_path, corpus, other_corpus):
    first_plan = LocalJob(tmp_path, corpus).make_plan()
    second_plan = LocalJob(tmp_path, other_corpus).make_plan()
    record_job(first_plan)
    with pytest.raises(InputError, match=r"has a job named tones whose corpus is .*--replace"):
        record_job(second_plan)


@pytest.mark.usefixtures("interrupted_training")
def test_replace_takes_over_the_name_and_keeps_the_earlier_trials(stored_job, other_corpus):
    earlier_trial_id = stored_job.trial_id
    arguments = ["run", str(stored_job.path), f"data.corpus={other_corpus}"]
    assert isinstance(CliRunner().invoke(app, arguments).exception, InputError)
    assert isinstance(CliRunner().invoke(app, [*arguments, "--replace"]).exception, InterruptedError)
    record = read_job(stored_job.store, stored_job.name)
    assert list(record.corpora) == [str(other_corpus)]
    assert record.earlier[0].trials == [earlier_trial_id]
