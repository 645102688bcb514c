"""Distributed decoding, and the selection of a trial's model."""

import pytest

from panurge.artifacts.export import export_model
from panurge.artifacts.selection import select_trial
from panurge.results.records import read_trial
from panurge.results.store_keys import get_checkpoint_prefix, get_scores_prefix
from panurge.training.checkpointing.checkpoints import CheckpointStore
from panurge_models.pretrained.weight_files import read_tensors
from tests.support import faults
from tests.support.comparison import assert_bit_identical
from tests.support.corpora import write_tsv_corpus
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("dev_count", "worker_count"), [(7, 3), (1, 2)])
def test_each_dev_utterance_is_decoded_once_when_ranks_get_unequal_counts(tmp_path, dev_count, worker_count):
    job = LocalJob(tmp_path, write_tsv_corpus(tmp_path / "tones", 8, dev_count, 1), {"train.max_updates": 1})
    job.run(worker_count=worker_count, worker_setup=faults.decode_frame_counts())
    prefix = get_scores_prefix(job.trial_id, job.read_report().configurations[0].protocol)
    frame_counts = (job.make_plan().dataset.splits["dev"].samples - 400) // 160 + 1
    assert job.store.read(f"{prefix}/dev.hyp").decode().split() == list(map(str, frame_counts))


def test_pulled_model_is_the_checkpoint_with_the_best_dev_score(tmp_path, corpus):
    settings = {"train.max_updates": 9, "train.eval_every_updates": 3, "train.warmup_updates": 9}
    job = LocalJob(tmp_path, corpus, settings)
    job.run(worker_setup=faults.stub_dev_scores({3: 10, 6: 25, 9: 3}))
    job.run("sweep.seeds=[1, 2]", worker_setup=faults.inject_nan_at_updates(range(2, 99)))

    healthy, diverged = job.read_report().trials
    assert diverged.status == "collapsed"
    assert diverged.updates == 6
    assert healthy.best_update == 6
    assert read_trial(job.store, healthy.id).greedy_dev == 25
    assert job.list_checkpoint_updates() == [6, 9]

    export_model(job.store, select_trial(job.store, job.name), tmp_path / "model")
    expected = CheckpointStore(job.store, healthy.id).load_checkpoint(6).weights
    assert_bit_identical(read_tensors([tmp_path / "model/model.safetensors"]), expected)


def test_damaged_best_checkpoint_falls_back_to_the_next_best(tmp_path, corpus, resumable_settings):
    job = LocalJob(tmp_path, corpus, resumable_settings | {"train.eval_every_updates": 2})
    dev_scores = faults.stub_dev_scores({2: 9, 4: 1, 6: 5, 8: 2})
    job.run(worker_setup=faults.combine_faults(dev_scores, faults.kill_before_update(7)))
    job.store.write(f"{get_checkpoint_prefix(job.trial_id, 2)}/model.safetensors", b"corrupt")

    job.run(worker_setup=dev_scores)
    trial = job.read_report().trials[0]
    assert trial.status == "finished"
    assert trial.best_update == 6
    assert trial.interventions[0].kind == "damage"
