import pytest

from panurge.reports.terminal import render_text
from panurge_models.audio.io import SAMPLE_RATE
from tests.support import faults
from tests.support.corpora import write_tsv_corpus
from tests.support.training import train_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def test_audio_and_time_by_activity_accumulate_across_attempts(tmp_path):
    corpus = write_tsv_corpus(tmp_path / "tones", 16, 2, 2)
    settings = {"train.max_updates": None, "train.max_epochs": 3, "cluster.micro_batch_seconds": 9}
    job = LocalJob(tmp_path, corpus, settings)
    worker_setup = faults.combine_faults(faults.delay_rank(1), faults.request_stop_at_update(2))
    job.run(worker_count=2, retry_failures=True, worker_setup=worker_setup)
    first_attempt = job.read_record().pace
    assert first_attempt.seconds["communication"] > 0.4, "rank 0 waited for the slow rank"
    assert first_attempt.seconds["loading"] < 0.4

    job.run(worker_setup=faults.delay_cache_reads(0.2))
    total = job.read_record().pace
    epoch_seconds = job.make_plan().dataset.splits["train"].samples.sum() / SAMPLE_RATE
    assert total.audio_seconds == pytest.approx(3 * epoch_seconds)
    assert total.padding == pytest.approx(0, abs=1e-9)
    assert total.seconds["loading"] > 0.4
    assert total.seconds["communication"] == first_attempt.seconds["communication"], "one worker does not communicate"
    for activity in ("compute", "evaluation", "checkpoints"):
        assert total.seconds[activity] > 0, activity
    assert job.read_report().trials[0].pace == total


def test_model_with_padded_batches_reports_its_padding(tmp_path, corpus, encoder):
    job = train_job(tmp_path, corpus, {"model.encoder": encoder("wavlm"), "cluster.micro_batch_seconds": 9})
    padding = job.read_record().pace.padding
    assert 0.01 < padding < 0.5
    assert f"{padding:.1%}" in render_text(job.read_report())
