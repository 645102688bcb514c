"""`cluster.micro_batch_seconds: auto`."""

import pytest

from panurge.training.devices import Machine
from panurge_models.audio.io import SAMPLE_RATE
from tests.support.training import train_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

AUTO_SETTINGS = {"cluster.micro_batch_seconds": None, "train.effective_batch": 24}


def test_probe_fits_the_unfrozen_phase_and_runs_once_per_job(on_a_cpu, tmp_path, corpus, encoder):
    settings = AUTO_SETTINGS | {"model.encoder": encoder(), "train.max_updates": 2, "train.freeze_encoder_updates": 1}

    def probe_seconds(directory_name, memory_gibibytes, *overrides):
        job = LocalJob(tmp_path / directory_name, corpus, settings)
        job.run(*overrides, machines=[Machine(1, [], False, memory_gibibytes)])
        return job.read_record().micro_batch_seconds

    unfrozen_seconds = probe_seconds("unfrozen", 0.004)
    frozen_seconds = probe_seconds("frozen", 0.004, "train.freeze_encoder_updates=always")
    assert 2 < unfrozen_seconds < frozen_seconds
    assert frozen_seconds <= probe_seconds("large", 16)
    assert probe_seconds("unfrozen", 16, "sweep.seeds=[2]") == unfrozen_seconds


@pytest.mark.parametrize("worker_count", [1, 2])
def test_micro_batch_is_at_most_twice_a_workers_part_of_the_mean_update(tmp_path, corpus, worker_count):
    job = train_job(tmp_path, corpus, AUTO_SETTINGS | {"train.max_updates": 1}, worker_count=worker_count)
    update_seconds = 24 * job.make_plan().dataset.splits["train"].samples.mean() / SAMPLE_RATE
    assert job.read_record().micro_batch_seconds == round(2 * update_seconds / worker_count)
