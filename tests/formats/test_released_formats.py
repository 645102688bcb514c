"""A release wrote each numbered directory here: a store with a finished and a killed trial, and a pulled model."""

import json
import shutil
from pathlib import Path

import pytest

import panurge_models
from panurge.artifacts.export import export_model
from panurge.artifacts.selection import read_initial_model_settings, select_trial
from panurge.config.loading import load_job
from panurge.config.parsing import flatten_keys
from panurge.evaluation.evaluate import evaluate_system
from panurge.reports.html import render_html
from panurge_models.records import FORMAT_VERSION
from tests.support.trials import LocalJob

FORMATS_DIRECTORY = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def release_directory(request, tmp_path):
    return shutil.copytree(FORMATS_DIRECTORY / str(request.param), tmp_path / "released")


def open_released_job(directory, name="tones"):
    """Return the job `name` of `directory`, with the release's job file in place of the one that `LocalJob` writes."""
    released_text = (directory / f"{name}.yaml").read_text()
    job = LocalJob(directory, "corpus", {"name": name})
    job.path.write_text(released_text)
    return job


def decode_corpus(model_directory, corpus):
    evaluation = evaluate_system(panurge_models.load(model_directory), corpus)
    return [entry.hypothesis for entry in evaluation.hypotheses]


@pytest.mark.slow
def test_stored_trials_are_found_by_their_ids_and_resume(release_directory):
    job = open_released_job(release_directory)
    *finished_states, killed_state = (trial.state for trial in job.make_plan("sweep.seeds=[1, 2]").trials.values())
    # The search with a language model has changed since, so such a trial is scored again.
    allowed_states = {"reused", "rescored"} if (release_directory / "lm").exists() else {"reused"}
    assert finished_states
    assert set(finished_states) <= allowed_states
    assert killed_state == "resumed"
    job.run("sweep.seeds=[1, 2]")
    assert [(trial.status, trial.updates) for trial in job.read_report().trials] == [("finished", 40)] * 2


@pytest.mark.slow
def test_a_model_pulled_by_that_release_or_by_this_one_gives_the_stored_hypotheses(release_directory):
    store = open_released_job(release_directory).store
    selection = select_trial(store, "tones")
    export_model(store, selection, release_directory / "pulled again")
    hypotheses_path = next(release_directory.glob(f"runs/trials/{selection.trial.id}/scores/*/test.hyp"))
    expected = hypotheses_path.read_text().splitlines()
    assert all(expected)
    for name in ("model", "pulled again"):
        assert decode_corpus(release_directory / name, release_directory / "corpus") == expected


@pytest.mark.parametrize("path", sorted(FORMATS_DIRECTORY.glob("*/defaults*.json")), ids=lambda path: path.parent.name)
def test_no_default_has_changed(tmp_path, path):
    """Trial ids omit defaults, so a changed default would reuse trials that were trained with another value."""
    expected = dict(flatten_keys(json.loads(path.read_text())))
    required_keys = {key: expected[key] for key in ("model.kind", "model.encoder", "model.llm") if key in expected}
    job_path = tmp_path / "any.yaml"
    job_path.write_text(json.dumps({"name": "any", "data.corpus": ".", **required_keys}))
    job = load_job(job_path).resolve(read_initial_model_settings).job
    actual = dict(flatten_keys(job.model_dump())) | {"storage": None, "data.corpus": "any"}
    assert {key: actual.get(key) for key in expected} == expected


def test_a_store_of_any_release_has_a_verdict_and_an_html_report(release_directory):
    job = open_released_job(release_directory)
    report = job.read_report()
    assert "from one seed" in report.verdict
    assert "The worst sentences" in render_html(job.store, report)


@pytest.mark.slow
def test_a_stored_search_keeps_its_sampled_configurations_and_its_decisions(tmp_path):
    job = open_released_job(shutil.copytree(FORMATS_DIRECTORY / "3", tmp_path / "released"), "search")
    expected = job.read_report()
    assert job.run() == []
    assert job.read_report().model_dump() == expected.model_dump()
    assert expected.configurations[1].set_aside.reason == "halved"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text-decoder", "ensemble"])
def test_a_pulled_model_with_parts_or_members_gives_its_original_hypotheses(name):
    directory = FORMATS_DIRECTORY / "4"
    expected = (directory / f"{name}.hyp").read_text().splitlines()
    assert decode_corpus(directory / name, directory / "corpus") == expected
