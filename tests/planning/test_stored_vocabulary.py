import shutil

import pytest

from panurge.results.leases import Driver, acquire_lease
from panurge.results.store_keys import get_vocabulary_prefix
from panurge.runner.registration import register_trials
from panurge.storage.manifest import MANIFEST_FILE, list_files, upload_with_manifest
from panurge_models.errors import InputError
from panurge_models.translator.settings import PIECES_FILE
from tests.support import faults
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def get_vocabulary_directory(job, trial_id):
    return job.store.root / get_vocabulary_prefix(trial_id)


def replace_pieces(job, trial_id, data, updates_manifest=True):
    """With `updates_manifest`, store what an earlier release stored from a damaged cache entry."""
    directory = get_vocabulary_directory(job, trial_id)
    (directory / PIECES_FILE).write_bytes(data)
    if updates_manifest:
        (directory / MANIFEST_FILE).unlink()
        upload_with_manifest(job.store, get_vocabulary_prefix(trial_id), list_files(directory))


def register_job(job, *overrides):
    return [spec.trial_id for spec in register_trials(job.make_plan(*overrides), "driver")]


DAMAGES = pytest.mark.parametrize(
    ("data", "updates_manifest"),
    [(b"", True), (bytes(100), True), (b"changed in the store", False)],
    ids=["empty", "zeroed", "checksum mismatch"],
)


@pytest.fixture(scope="module")
def interrupted_job(tmp_path_factory, corpus):
    """A job whose trial has a checkpoint."""
    job = LocalJob(tmp_path_factory.mktemp("interrupted"), corpus, {"train.checkpoint_every_updates": 1})
    job.run(worker_setup=faults.kill_before_update(3))
    return job


@pytest.fixture
def resumable_job(interrupted_job, tmp_path, corpus):
    shutil.copytree(interrupted_job.storage, tmp_path / "runs")
    return LocalJob(tmp_path, corpus, {"train.checkpoint_every_updates": 1})


def test_a_vocabulary_that_was_emptied_in_the_cache_does_not_reach_the_store(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    job = LocalJob(tmp_path, corpus)
    job.make_plan()
    (path,) = tmp_path.glob(f"cache/inputs/*/vocabulary/{PIECES_FILE}")
    expected = path.read_bytes()
    path.write_bytes(b"")
    (trial_id,) = register_job(job)
    assert (get_vocabulary_directory(job, trial_id) / PIECES_FILE).read_bytes() == expected


@DAMAGES
def test_a_damaged_vocabulary_is_repaired_in_every_stage_that_has_not_trained(tmp_path, corpus, data, updates_manifest):
    job = LocalJob(tmp_path, corpus, {"stages": {"first": {}, "second": {}}})
    trial_ids = register_job(job)
    paths = [path for trial_id in trial_ids for path in get_vocabulary_directory(job, trial_id).iterdir()]
    expected = [path.read_bytes() for path in paths]
    for trial_id in trial_ids:
        replace_pieces(job, trial_id, data, updates_manifest)
    register_job(job)
    assert [path.read_bytes() for path in paths] == expected


def test_the_vocabulary_of_a_trial_that_another_driver_holds_is_not_replaced(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus)
    (trial_id,) = register_job(job)
    replace_pieces(job, trial_id, b"from the other driver")
    with Driver(job.store, job.name).run_heartbeat() as driver, acquire_lease(job.store, trial_id, driver.id):
        register_job(job)
    assert (get_vocabulary_directory(job, trial_id) / PIECES_FILE).read_bytes() == b"from the other driver"


@DAMAGES
def test_a_damaged_vocabulary_that_a_checkpoint_depends_on_is_rejected(resumable_job, data, updates_manifest):
    trial_id = resumable_job.trial_id
    replace_pieces(resumable_job, trial_id, data, updates_manifest)
    with pytest.raises(InputError, match=rf"vocabulary is damaged(.|\n)*rm tones --trial {trial_id} --scores"):
        register_job(resumable_job)
    assert (get_vocabulary_directory(resumable_job, trial_id) / PIECES_FILE).read_bytes() == data


def test_a_valid_vocabulary_that_differs_from_the_planned_one_is_kept_with_its_checkpoint(resumable_job):
    trial_id = resumable_job.trial_id
    path = get_vocabulary_directory(resumable_job, trial_id) / PIECES_FILE
    # Another SentencePiece version may write a field that this one does not know: here number 200, with the value 1.
    expected = path.read_bytes() + b"\xc0\x0c\x01"
    replace_pieces(resumable_job, trial_id, expected)
    register_job(resumable_job)
    assert path.read_bytes() == expected
