"""What a submitted job takes to the head node, tested without Ray."""

import shutil

import pytest
from typer.testing import CliRunner

from panurge.artifacts.selection import read_initial_model_settings
from panurge.cli.main import app
from panurge.cluster.connection import Cluster
from panurge.config.loading import load_job
from panurge.lm.build_inputs import build_lm
from panurge.planning.input_directories import InputDirectories
from panurge.results.records import read_job
from panurge.runner.preflight import run_preflight
from panurge.runner.registration import record_job, register_trials
from panurge.runner.submission import receive_request, submit_job
from panurge.training.devices import Machine
from panurge_models.errors import InputError
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.jobs_api import RecordingJobsApi
from tests.support.steno import make_steno_job, pull_model
from tests.support.text_models import make_llm_keys
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def submit_local_job(job, overrides=()):
    api = RecordingJobsApi()
    submit_job(load_job(job.path, overrides).resolve(read_initial_model_settings), api, until=None)
    return api


def list_trial_records(plan):
    return [trial.record for trial in plan.trials.values()]


def list_configuration_records(plan):
    return [candidate.make_records() for candidate in plan.scheduler.candidates]


@pytest.fixture
def switch_to_head_node(tmp_path, monkeypatch):
    """Return a function that deletes the submitting machine's directory, and switches to an empty cache."""

    def switch_machine(local_directory):
        shutil.rmtree(local_directory)
        monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "head-cache"))

    return switch_machine


def plan_on_head_node(api, store):
    request = receive_request(*api.drive_arguments)
    cluster = Cluster([Machine(4, [], False)], is_embedded=False)
    return run_preflight(request.job, cluster, store, InputDirectories(store, request.staged_inputs))


@pytest.mark.parametrize("uses_init_from", [False, True])
def test_head_node_plans_the_same_trials_without_the_local_directories(
    tmp_path, gemma, recogniser, monkeypatch, switch_to_head_node, uses_init_from
):
    laptop = tmp_path / "laptop"
    first_corpus = write_tsv_corpus(laptop / "first")
    second_corpus = write_tsv_corpus(laptop / "second", 9, 2, 3)
    settings = {
        "storage": tmp_path / "store",
        "data.test": [str(first_corpus), {"path": str(second_corpus), "first": 2}],
        "model.encoder": shutil.copytree(gemma, laptop / "encoder"),
        "model.units": "gemma",
        "train.max_updates": None,
        "train.max_epochs": 2,
        "train.learning_rate": None,
        "stages": {"one": {}, "two": {"data": {"corpus": [{"path": str(second_corpus), "repeat": 2}]}}},
        "sweep.search": "random",
        "sweep.configurations": 2,
        "sweep.space": {"train.learning_rate": {"log_uniform": [1e-3, 2e-3]}},
    }
    job = make_steno_job(laptop, first_corpus, settings)
    (laptop / "encoder/secret.json").write_text("not for the store")
    build_lm(laptop / "lm", [], job=job.path, memory_gibibytes=0.25)
    overrides = [f"decode.lm={laptop / 'lm'}"]
    if uses_init_from:
        overrides += ["model=null", f"model.init_from={pull_model(recogniser, laptop / 'model')}"]
    local_plan = job.make_plan(*overrides)

    def read_modification_times(keys):
        return {key: (job.store.root / key).stat().st_mtime_ns for key in keys}

    submit_local_job(job, overrides)
    input_keys = job.store.list_keys("inputs")
    modification_times = read_modification_times(input_keys)
    assert [key for key in input_keys if "secret" in key] == []
    api = submit_local_job(job, overrides)
    assert read_modification_times(input_keys) == modification_times, "stored inputs are not uploaded again"
    assert len(job.store.list_keys("inputs")) == len(input_keys) + 2, "only the request and its manifest are new"

    switch_to_head_node(laptop)
    monkeypatch.setattr("panurge.data.shards.streaming.Shard.iterate_reads", None)  # the driver must not read audio
    head_plan = plan_on_head_node(api, job.store)
    assert list_trial_records(head_plan) == list_trial_records(local_plan)
    assert list_configuration_records(head_plan) == list_configuration_records(local_plan)
    assert len(register_trials(head_plan, api.submission.metadata["driver"])) == 4


@pytest.mark.parametrize("uses_init_from", [False, True])
def test_text_model_and_fused_encoder_are_staged(
    tmp_path, corpus, text_model, encoder, switch_to_head_node, uses_init_from
):
    laptop = tmp_path / "laptop"
    llm = shutil.copytree(text_model(), laptop / "llm")
    fused_encoder = shutil.copytree(encoder(), laptop / "fused")
    (llm / "notes.txt").write_text("not for the store")
    settings = make_llm_keys(llm, fuse=[str(fused_encoder)]) | {"storage": tmp_path / "store", "train.max_updates": 1}
    job = LocalJob(laptop, corpus, settings)
    overrides = []
    if uses_init_from:
        job.run()
        overrides = ["name=next", f"model.init_from={pull_model(job, laptop / 'model')}"]
    local_plan = job.make_plan(*overrides)

    api = submit_local_job(job, overrides)
    switch_to_head_node(laptop)
    assert list_trial_records(plan_on_head_node(api, job.store)) == list_trial_records(local_plan)
    assert [key for key in job.store.list_keys("inputs") if "notes" in key] == []


def test_head_node_rejects_another_version_and_a_store_that_it_cannot_see(tmp_path, corpus):
    version, storage, digest = submit_local_job(LocalJob(tmp_path, corpus)).drive_arguments
    with pytest.raises(InputError, match="The head has Panurge"):
        receive_request("0.3.0+other", storage, digest)
    with pytest.raises(InputError, match="does not see the store"):
        receive_request(version, str(tmp_path / "another disk"), digest)


@pytest.fixture
def submit_and_drive(monkeypatch, interrupted_training, switch_to_head_node):
    """Return a function that runs `panurge submit`, deletes the local corpus, and runs the head node's command.

    It returns the exception that ended that command: `InterruptedError` once training would have started.
    """
    api = RecordingJobsApi()
    monkeypatch.setattr("panurge.cluster.jobs_api.JobsApi", lambda address: api)

    def run_commands(job, local_corpus, *options):
        submit_result = CliRunner().invoke(app, ["submit", str(job.path), *options], catch_exceptions=False)
        assert submit_result.exit_code == 0
        switch_to_head_node(local_corpus)
        return CliRunner().invoke(app, ["drive", *api.drive_arguments]).exception

    return run_commands


@pytest.fixture
def conflicting_job(tmp_path, corpus, other_corpus):
    """A job on `other_corpus`, whose name the store already has for a job on `corpus`."""
    record_job(LocalJob(tmp_path, corpus).make_plan())
    return LocalJob(tmp_path, other_corpus)


def test_submit_without_replace_leaves_the_name_to_the_stored_job(
    corpus, other_corpus, conflicting_job, submit_and_drive
):
    error = submit_and_drive(conflicting_job, other_corpus)
    assert isinstance(error, InputError)
    assert "--replace" in str(error)
    assert list(read_job(conflicting_job.store, conflicting_job.name).corpora) == [str(corpus)]


def test_submit_with_replace_takes_over_the_name(other_corpus, conflicting_job, submit_and_drive):
    error = submit_and_drive(conflicting_job, other_corpus, "--replace")
    assert isinstance(error, InterruptedError)
    assert list(read_job(conflicting_job.store, conflicting_job.name).corpora) == [str(other_corpus)]


def test_submitted_job_with_a_blind_test_split_plans_the_same_trials(tmp_path, submit_and_drive):
    write_mtedx_corpus(tmp_path / "laptop", count=9)
    corpus = tmp_path / "laptop/fr-en"
    for language in ("fr", "en"):
        (corpus / f"data/test/txt/test.{language}").unlink()
    job = LocalJob(tmp_path, corpus, {"data.keep": ["overlap"]})
    local_trial_ids = list(job.make_plan().trials)

    assert isinstance(submit_and_drive(job, corpus), InterruptedError)
    record = read_job(job.store, job.name)
    assert record.last_run_trial_ids == local_trial_ids
    assert "no references" in record.about_corpus
