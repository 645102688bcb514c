import pytest

from panurge.results.records import get_last_checkpoint_update
from tests.support import faults
from tests.support.comparison import assert_bit_identical
from tests.support.training import train_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def test_all_ranks_take_a_timed_checkpoint_at_the_same_update(
    tmp_path, corpus, resumable_settings, reference_checkpoint
):
    job = LocalJob(tmp_path, corpus, resumable_settings | {"train.checkpoint_every_minutes": 0.4 / 60})
    job.run(worker_count=2, worker_setup=faults.combine_faults(faults.delay_rank(1), faults.kill_before_update(7)))
    assert get_last_checkpoint_update(job.store, job.trial_id) >= 4
    assert len(job.list_checkpoint_updates()) == 2

    job.run(worker_count=2)
    assert_bit_identical(job.load_checkpoint().optimizer, reference_checkpoint.optimizer)


def test_slow_rank_does_not_change_scheduled_checkpoints(tmp_path, corpus):
    settings = {"train.checkpoint_every_updates": 1}
    expected = train_job(tmp_path / "reference", corpus, settings, worker_count=2)
    actual = train_job(tmp_path / "slow", corpus, settings, worker_count=2, worker_setup=faults.delay_rank(1))
    assert_bit_identical(actual.load_checkpoint().optimizer, expected.load_checkpoint().optimizer)


def test_training_continues_during_an_upload(tmp_path, corpus, resumable_settings):
    job = LocalJob(tmp_path, corpus, resumable_settings | {"train.checkpoint_every_updates": 3})
    job.run(worker_setup=faults.combine_faults(faults.delay_rank(0), faults.delay_uploads(0.6)))
    assert 0.6 < job.read_record().checkpoint_wait_seconds < 1.4, "training waits for the last of three uploads only"
