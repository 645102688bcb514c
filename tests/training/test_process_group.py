"""The process group's device, timeouts and barriers."""

import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from panurge.training.context import TrainingContext
from panurge.training.dataloading.state_cache import CachedStates
from panurge.training.process_group import join_process_group
from tests.support import faults
from tests.support.trials import LocalJob


def test_device_is_selected_before_the_group_is_created(monkeypatch):
    """With GPUs 2 and 10, Ray sets CUDA_VISIBLE_DEVICES=10,2, so local rank 0 owns cuda:1."""
    events = []
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "0"})
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, *_, **__: events.append((backend, dist.get_node_local_rank()))
    )
    join_process_group(torch.device("cuda:1"), "file:///unused", 0, 2)
    assert events == [torch.device("cuda:1"), ("nccl", 1)]


def shorten_default_timeout():
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.05)


@pytest.mark.slow
def test_deepspeed_waits_for_a_slow_rank_beyond_torchs_default_timeout(tmp_path, corpus):
    """At ZeRO stage 2, an update's first collective is DeepSpeed's."""
    job = LocalJob(tmp_path, corpus, {"train.max_updates": 2})
    worker_setup = faults.combine_faults(shorten_default_timeout, faults.delay_rank(1))
    assert job.run(worker_count=2, zero_stage=2, worker_setup=worker_setup) == [0, 0]


def delay_cache_fill_on_rank_one(marker_path):
    fill = CachedStates.fill
    build_model = TrainingContext.build_model

    def fill_slowly(*args, **kwargs):
        fill(*args, **kwargs)
        if dist.get_rank() == 1 and not marker_path.exists():
            time.sleep(1.5)
            marker_path.touch()

    def build_model_after_fill(*args, **kwargs):
        assert marker_path.exists(), "rank 0 continued while rank 1 was filling its cache"
        return build_model(*args, **kwargs)

    CachedStates.fill = fill_slowly
    TrainingContext.build_model = build_model_after_fill


@pytest.mark.slow
def test_no_rank_builds_its_model_until_all_have_filled_their_caches(tmp_path, corpus, encoder):
    settings = {"model.encoder": encoder(), "train.max_updates": 2, "train.freeze_encoder_updates": 2}
    job = LocalJob(tmp_path, corpus, settings)
    assert job.run(worker_count=2, worker_setup=partial(delay_cache_fill_on_rank_one, tmp_path / "filled")) == [0, 0]
