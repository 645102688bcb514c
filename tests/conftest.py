import json
import os
import subprocess
import sys
import uuid
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from infra.seaweed import BUCKET
from tests.support.corpora import write_tsv_corpus
from tests.support.s3 import run_seaweedfs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="train and decode on the first GPU")
    parser.addoption("--failures", metavar="FILE", help="append each failure to this JSON Lines file as it happens")


class _FailureLog:
    def __init__(self, path):
        self.path = Path(path)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            error = f"{report.longreprtext[-3000:]}\n{report.capstderr[-3000:]}"
            with self.path.open("a") as file:
                file.write(json.dumps({"name": report.nodeid, "error": error}) + "\n")


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    if config.getoption("failures") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailureLog(config.getoption("failures")))


@pytest.fixture
def device(pytestconfig):
    import torch

    from panurge.training.devices import configure_cudnn

    configure_cudnn()
    return torch.device("cuda:0" if pytestconfig.getoption("gpu") else "cpu")


@pytest.fixture
def on_a_cpu(pytestconfig):
    if pytestconfig.getoption("gpu"):
        pytest.skip("This test applies only to a CPU.")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, pytestconfig):
    """Hide the developer's store, cluster, credentials and cache from the tests, and the GPUs unless --gpu is set."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "PANURGE_"))]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if pytestconfig.getoption("gpu"):
            patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # workers are forked
        else:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("TEST_DEVICE", "cuda" if pytestconfig.getoption("gpu") else "cpu")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PANURGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small corpus that all tests share. A test that modifies a corpus must write its own."""
    return write_tsv_corpus(tmp_path_factory.mktemp("corpus") / "tones")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A function that returns the directory of a tiny encoder, given its family and dropout."""
    from tests.support.encoders import write_encoder

    @cache
    def get_directory(family="wav2vec2", dropout=0.1):
        path = tmp_path_factory.mktemp("encoder") / family
        write_encoder(path, family, dropout)
        return path

    return get_directory


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """A function that returns the directory of a tiny LLM or translation model, given its family."""
    from tests.support.text_models import write_text_model

    @cache
    def get_directory(family="llama"):
        write_text_model(path := tmp_path_factory.mktemp("text") / family, family)
        return path

    return get_directory


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The directory of a tiny EmbeddingGemma 2, with its tokenizer and embeddings."""
    from tests.support.steno import write_gemma

    write_gemma(path := tmp_path_factory.mktemp("gemma") / "embeddinggemma")
    return path


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A corpus of tones, with pauses, that is large enough to learn from."""
    return write_tsv_corpus(
        tmp_path_factory.mktemp("learnt") / "tones", 1200, 12, 20, max_word_count=4, has_pauses=True
    )


@pytest.fixture(scope="session")
def recogniser(tmp_path_factory, tones):
    """A finished Sténo job, trained on `tones`."""
    from tests.support.steno import make_steno_job

    reader = {"layers": 1, "heads": 0, "block_kernel": 7, "width": 48, "text_width": 24}
    keys = {"model.reader": reader, "model.dropout": 0.0, "train.augment.time_mask": 0.0, "train.learning_rate": 8e-3}
    keys |= {"train.max_updates": 300, "train.effective_batch": 16, "cluster.micro_batch_seconds": 20}
    job = make_steno_job(tmp_path_factory.mktemp("recogniser"), tones, keys)
    job.run()
    return job


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, isolated_environment):
    with run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as variables:
        yield variables


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URI of an empty S3 store."""
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def command(tmp_path):
    """A function that runs `panurge` in a subprocess, and checks its exit status."""

    def run(*arguments, status=0, **variables):
        line = [sys.executable, "-m", "panurge", *map(str, arguments)]
        done = subprocess.run(
            line, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
