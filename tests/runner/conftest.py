from contextlib import nullcontext

import pytest

from panurge.cluster.connection import Cluster
from panurge.runner import run
from panurge.training.devices import Machine
from tests.support.corpora import write_tsv_corpus


@pytest.fixture
def interrupted_training(monkeypatch):
    """Make a job plan and register its trials without Ray, and raise `InterruptedError` in place of training them."""

    def interrupt_round(*arguments):
        raise InterruptedError

    monkeypatch.setattr(run, "open_cluster", lambda: nullcontext(Cluster([Machine(4, [], False)], is_embedded=True)))
    monkeypatch.setattr(run, "_train_round", interrupt_round)


@pytest.fixture
def other_corpus(tmp_path):
    """A corpus that shares no audio with the `corpus` fixture."""
    return write_tsv_corpus(tmp_path / "other", 12, 2, 2, has_pauses=True)
