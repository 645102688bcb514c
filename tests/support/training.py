"""Job settings and helpers that the numerical tests of training share."""

import numpy as np

from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching
from panurge.training.optim.engine import ADAM_BETAS
from tests.support.corpora import sample_segment_lengths
from tests.support.recipes import make_test_recipe
from tests.support.trials import LocalJob

# Every source of randomness is on. Adam's large eps keeps it from amplifying rounding errors.
STOCHASTIC_SETTINGS = {
    "model.encoder_layer": "all",
    "model.adapter.layers": 1,
    "model.ctc_weight": 0.3,
    "model.dropout": 0.1,
    "train.augment": {"time_mask": 0.2, "time_mask_seconds": 0.06, "frequency_mask": 0.1, "speeds": [0.9, 1.0, 1.1]},
    "train.adam_eps": 1e-3,
    "train.encoder_learning_rate": 1e-3,
    "train.freeze_convolutions": False,
}
DETERMINISTIC_SETTINGS = STOCHASTIC_SETTINGS | {"model.dropout": 0.0, "train.augment": {"time_mask": 0.0}}
# Without clipping, Adam's first moment after one update is a multiple of that update's gradient.
SINGLE_UPDATE_SETTINGS = {"train.max_updates": 1, "train.freeze_encoder_updates": 0, "train.clip_norm": 1e9}
PACKED_BATCHING = MicroBatching(120)


def train_job(directory, corpus, settings, **run_options):
    job = LocalJob(directory, corpus, settings)
    job.run(**run_options)
    return job


def load_gradients(job):
    """Return, by parameter name, the gradient of a job that ran with `SINGLE_UPDATE_SETTINGS`."""
    return {
        name.removesuffix("/exp_avg"): moment / (1 - ADAM_BETAS[0])
        for name, moment in job.load_checkpoint().optimizer.items()
        if name.endswith("/exp_avg")
    }


def load_adam_step_counts(job):
    """Return the distinct values of Adam's `step` in the job's latest checkpoint."""
    return {int(step) for name, step in job.load_checkpoint().optimizer.items() if name.endswith("/step")}


def build_sampler(row_count, batching=PACKED_BATCHING, seed=1, **train_settings):
    """Return a sampler over a synthetic split with realistic durations."""
    rows = np.arange(row_count)
    shards = rows % (1 + row_count // 128)
    return BatchSampler(
        sample_segment_lengths(row_count), shards, rows, make_test_recipe(**train_settings), seed, batching
    )


def compute_worker_costs(update, worker_count):
    return [
        sum(batch.cost for batch in update.get_worker_batches(rank, worker_count, equal_counts=False))
        for rank in range(worker_count)
    ]
