import pytest

from tests.support.training import train_job


@pytest.fixture(scope="session")
def resumable_settings():
    return {"train.max_updates": 8, "train.warmup_updates": 2}


@pytest.fixture(scope="session")
def reference_checkpoint(tmp_path_factory, corpus, resumable_settings):
    """The final checkpoint of an uninterrupted two-worker job with `resumable_settings`."""
    job = train_job(tmp_path_factory.mktemp("reference"), corpus, resumable_settings, worker_count=2)
    return job.load_checkpoint()
