"""Jobs on one real Ray cluster of two slots, with a real S3 server that rejects checksum headers."""

import json
import os
import threading
import uuid
from pathlib import Path

import pytest
import ray

import panurge
import panurge_models
from infra.seaweed import BUCKET
from panurge.cluster.local_ray import override_environment, start_local_ray
from panurge.cluster.nodes import get_live_nodes
from panurge.cluster.ray_data import RayDataExecutor, find_nodes
from panurge.config.label_loading import load_label_job
from panurge.data.executors import TaskError
from panurge.data.registry import read_corpus
from panurge.data.shards import audio_loading
from panurge.data.shards.writer import SplitWriter
from panurge.evaluation.evaluate import evaluate_system
from panurge.labelling.run import run_labelling
from panurge.lm.build_inputs import build_lm
from panurge.lm.tune_run import tune_lm
from panurge.planning import data_preparation
from panurge.planning.data_preparation import Preparer
from panurge.results.store_keys import get_checkpoints_prefix, get_traceback_key
from panurge.storage import open_store
from panurge.training.devices import Machine, detect_local_machine
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.fault_injection_run import wait_until
from tests.support.labelling import SENTENCES, match_sentences, write_label_job, write_recording, write_two_teachers
from tests.support.outputs import decode_test_split, read_stored_hypotheses
from tests.support.s3 import ACCESS_KEY_ID, SECRET_ACCESS_KEY, reject_checksum_headers, run_proxy
from tests.support.steno import make_steno_job, pull_model
from tests.support.text_models import make_llm_keys
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def make_s3_uri():
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


def read_objects(store, prefix):
    return {key: store.read(key) for key in store.list_keys(prefix)}


def list_reserved_resources():
    free = ray.available_resources()
    total = ray.cluster_resources()
    return [name for name in ("CPU", "memory") if free.get(name) != total[name]]


@pytest.fixture(scope="module")
def cluster(s3_server, tmp_path_factory):
    """A running Ray whose workers have their own cache, as those of another host would."""
    driver_cache = os.environ["PANURGE_CACHE"]
    with (
        run_proxy(s3_server["AWS_ENDPOINT_URL"], reject_checksum_headers) as endpoint,
        override_environment(s3_server | {"AWS_ENDPOINT_URL": endpoint}),
        override_environment({"PANURGE_CACHE": str(tmp_path_factory.mktemp("node"))}),
        start_local_ray(Machine(2, [], False)),
    ):
        os.environ["PANURGE_CACHE"] = driver_cache
        yield


@pytest.fixture(scope="module")
def finished_sweep(cluster, tmp_path_factory, corpus, encoder):
    """A job of three trials that each take both slots, and stop early."""
    settings = {
        "storage": make_s3_uri(),
        "model.encoder": encoder(),
        "cluster.workers": 2,
        "train.max_updates": 500,
        "train.eval_every_updates": 2,
        "train.patience": 1,
        "train.warmup_updates": 1,
        "train.freeze_encoder_updates": 2,
        "train.encoder_warmup_updates": 1,
        "train.learning_rate": 1e-5,
        "sweep.seeds": [1, 2, 3],
    }
    job = LocalJob(tmp_path_factory.mktemp("sweep"), corpus, settings)
    panurge.run(job.path)
    return job


def test_more_trials_than_slots_all_finish_and_release_their_resources(finished_sweep):
    trials = finished_sweep.read_report().trials
    assert [trial.status for trial in trials] == ["finished"] * 3
    assert all(trial.updates < 500 for trial in trials)
    wait_until(lambda: not list_reserved_resources(), 30)


def test_no_actor_queries_the_dashboard_port_with_the_token(finished_sweep):
    actor_classes = {actor["ActorClassName"] for actor in ray._private.state.actors().values()}
    assert "RayTrainWorker" in actor_classes
    assert "PlacementGroupCleaner" not in actor_classes


def test_training_on_ray_matches_training_in_plain_processes(finished_sweep, tmp_path, corpus):
    local_job = LocalJob(tmp_path, corpus)
    local_job.path.write_text(finished_sweep.path.read_text())
    seed = finished_sweep.read_report().trials[0].seed
    local_job.run(f"storage={local_job.storage}", f"sweep.seeds=[{seed}]", worker_count=2)
    assert local_job.trial_id == finished_sweep.trial_id
    assert local_job.read_history() == finished_sweep.read_history()


def test_no_credential_is_in_a_stored_file_a_log_or_a_ray_record(finished_sweep):
    store = finished_sweep.store
    stored_files = [data for prefix in ("jobs", "trials", "inputs") for data in read_objects(store, prefix).values()]
    session_directory = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    logs = [path.read_bytes() for path in session_directory.rglob("*") if path.is_file()]
    ray_records = repr([ray._private.state.jobs(), ray.get_runtime_context().runtime_env]).encode()
    assert len(stored_files) > 20
    assert len(logs) > 20
    for credential in (ACCESS_KEY_ID, SECRET_ACCESS_KEY):
        assert not any(credential.encode() in data for data in [*stored_files, *logs, ray_records])


def test_failed_trial_reports_its_cause_and_its_node_and_does_not_stop_a_search(cluster, tmp_path, corpus):
    settings = {
        "sweep": {"search": "random", "configurations": 2, "halving": 2, "finalists": 1},
        "sweep.space": {"model.dropout": {"uniform": [0, 0.5]}},
        "train.eval_every_updates": 2,
    }
    job = LocalJob(tmp_path, corpus, settings)
    failing_id, healthy_id = job.make_plan().trials
    job.store.write(get_checkpoints_prefix(failing_id), b"a file in place of a directory")
    healthy, failed = panurge.run(job.path).trials
    assert healthy.id == healthy_id
    assert healthy.status == "finished"
    assert failed.status == "failed"
    assert "cannot be used" in failed.error
    assert "Traceback" not in failed.error
    assert not failed.interventions, "a permanent failure must not be retried"
    heading, first_line, *_ = job.store.read(get_traceback_key(failing_id)).decode().splitlines()
    assert heading.endswith("(127.0.0.1):")
    assert first_line.startswith("Traceback")


@pytest.mark.skipif(detect_local_machine().memory_gibibytes < 13, reason="trials share cores only where each has 4 GiB")
def test_three_trials_run_concurrently_on_two_cores(cluster, tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"sweep.seeds": [1, 2, 3]})
    free_core_samples = []
    stop_event = threading.Event()

    def sample_free_cores():
        while not stop_event.wait(0.2):
            free_core_samples.append(ray.available_resources().get("CPU", 0))

    threading.Thread(target=sample_free_cores, daemon=True).start()
    try:
        trials = panurge.run(job.path).trials
    finally:
        stop_event.set()
    assert [trial.status for trial in trials] == ["finished"] * 3
    # Two workers with whole cores would leave 0, and two with fractions would leave 0.668.
    assert min(free_core_samples) == pytest.approx(2 - 3 * 0.666)


def test_more_workers_than_slots_is_rejected(cluster, tmp_path, corpus):
    with pytest.raises(panurge.InputError, match="asks for 4 workers, and the cluster has 2 cores"):
        panurge.run(LocalJob(tmp_path, corpus).path, ["cluster.workers=4"])


def test_workers_of_a_second_stage_fetch_its_corpora_and_the_language_model(cluster, tmp_path, corpus):
    second_corpus = str(write_tsv_corpus(tmp_path / "more", 9, 1, 1))
    stages = {"first": {}, "second": {"data": {"corpus": [str(corpus), {"path": second_corpus, "repeat": 2}]}}}
    job = make_steno_job(tmp_path, corpus, {"storage": make_s3_uri(), "stages": stages})
    build_lm(tmp_path / "lm", [], job=job.path, memory_gibibytes=0.25)
    report = panurge.run(job.path, [f"decode.lm={tmp_path / 'lm'}", "decode.beam_size=2"])
    assert report.succeeded
    assert {"wer", "greedy_wer"} < report.trials[0].scores["test"].keys()


def test_workers_of_a_speech_llm_fetch_its_pretrained_directories(cluster, tmp_path, corpus, text_model, encoder):
    settings = make_llm_keys(text_model(), tuning="whole", fuse=[str(encoder())])
    settings |= {"cluster.workers": 2, "cluster.zero_stage": 3, "storage": make_s3_uri()}
    job = LocalJob(tmp_path, corpus, settings)
    assert panurge.run(job.path).succeeded
    assert decode_test_split(pull_model(job, tmp_path / "model"), corpus) == read_stored_hypotheses(job)


def test_lm_tuning_corrects_bad_weights_with_one_encoder_pass(cluster, tmp_path, recogniser, tones, text_model):
    directory = pull_model(recogniser, tmp_path / "model")
    build_lm(directory / "lm", [tones], memory_gibibytes=0.25)
    config_path = directory / "lm/lm_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"beta": -20, "beam": 8}))
    model = panurge_models.load(directory)
    untuned_wer = evaluate_system(model, tones, "dev").scores["wer"]
    batch_sizes = []
    model.encoder.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0].layout)))

    output = tune_lm(model, [tones], llm=str(text_model()), n_best=4)

    tuned_model = panurge_models.load(directory)
    tuned_wer = evaluate_system(tuned_model, tones, "dev").scores["wer"]
    _, _, rescoring_table, _ = output.split("\n\n")
    assert tuned_wer < untuned_wer
    assert rescoring_table.splitlines()[1].split()[-1] == f"{tuned_wer:.2f}"
    assert sum(batch_sizes) == 12
    assert tuned_model.settings.n_best == 4
    assert (directory / "lm/llm/model.safetensors").is_file()


def test_preparing_a_corpus_on_ray_data_matches_preparing_it_locally(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(data_preparation, "_LARGE_UTTERANCES", 300)
    write_mtedx_corpus(tmp_path, 300, ["train"])
    utterances = read_corpus(tmp_path).splits["train"]
    local_store = open_store(str(tmp_path / "local"))
    SplitWriter(utterances).run(local_store)
    monkeypatch.setattr(audio_loading, "read_pcm", None)  # this process must decode nothing
    remote_store = open_store(make_s3_uri())
    Preparer(remote_store, find_nodes).run(SplitWriter(utterances), "Reading")
    assert read_objects(remote_store, "inputs") == read_objects(local_store, "inputs")


def test_task_whose_worker_dies_is_retried_a_limited_number_of_times(cluster, tmp_path):
    marker_path = tmp_path / "died"

    def exit_or_return(number):
        """Exit at every call with a negative `number`, and at the first call with 2."""
        if number < 0 or (number == 2 and not marker_path.exists()):
            marker_path.touch()
            os._exit(1)
        return number

    executor = RayDataExecutor(list(get_live_nodes()), worker_count=1)
    assert list(executor(exit_or_return, [0, 1, 2, 3])) == [0, 1, 2, 3]
    with pytest.raises(TaskError, match="failed 3 times"):
        list(executor(exit_or_return, [-1]))


def test_labelling_runs_on_ray_data(cluster, tmp_path, recogniser):
    write_recording(tmp_path / "raw/talk.flac", SENTENCES)
    job_path = write_label_job(tmp_path, {"label.teachers": write_two_teachers(recogniser, tmp_path)})
    record = run_labelling(load_label_job(job_path))
    utterances = read_corpus(record.output).splits["train"]
    assert match_sentences(utterance.transcript for utterance in utterances) == SENTENCES
