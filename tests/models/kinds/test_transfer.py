"""Models that start from a trained Sténo, and joint decoding."""

import shutil

import numpy as np
import pytest
import torch

import panurge_models
from panurge.evaluation.evaluate import evaluate_system
from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import pack_waveforms
from tests.support import faults
from tests.support.corpora import generate_utterances
from tests.support.outputs import decode_test_split, read_stored_hypotheses
from tests.support.steno import make_steno_job, pull_model
from tests.support.text_models import make_llm_keys
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

pytestmark = pytest.mark.slow

ADAPTER_KEYS = {"model.adapter": {"layers": 1, "kernel": 3}, "model.translation_ctc_weight": 0.3}


@pytest.fixture(scope="module")
def steno_directory(recogniser, tmp_path_factory):
    return pull_model(recogniser, tmp_path_factory.mktemp("start") / "steno")


def make_init_keys(source):
    return {"model.encoder": None, "model.init_from": source}


@torch.no_grad()
def run_adapter(translator, waveforms):
    states = translator.encoder(pack_waveforms(waveforms))
    return translator.head.adapter(states.values, states.layout).split()


def test_translator_learns_from_the_units_of_a_frozen_recognizer(tmp_path, tones, steno_directory):
    settings = {
        "model.from_recogniser": "units",
        "model.decoder.width": 32,
        "model.dropout": 0.0,
        "train.max_updates": 150,
        "train.effective_batch": 16,
        "train.learning_rate": 1e-2,
        "train.select_by": "chrf",
        "train.augment.time_mask": 0.0,
        "cluster.micro_batch_seconds": 20,
    }
    job = LocalJob(tmp_path, tones, make_init_keys(steno_directory) | ADAPTER_KEYS | settings)
    job.run()
    translator = panurge_models.load(pull_model(job, tmp_path / "model"), device="cpu")
    chrf = evaluate_system(translator, tones).scores["chrf"]
    assert chrf == job.read_report().trials[0].test
    assert chrf > 2 * evaluate_system(translator, tones, shuffle_audio=True).scores["chrf"]

    steno = panurge_models.load(steno_directory, device="cpu")
    torch.testing.assert_close(translator.head.adapter.recogniser.state_dict(), steno.head.state_dict(), atol=0, rtol=0)

    waveforms = [waveform for waveform, _, _ in generate_utterances(3, np.random.default_rng(9), 4)]
    for waveform, batched in zip(waveforms, run_adapter(translator, waveforms), strict=True):
        (unbatched,) = run_adapter(translator, [waveform])
        torch.testing.assert_close(unbatched, batched)


@pytest.mark.parametrize("from_recogniser", ["states", "units"])
def test_resumed_two_worker_run_matches_one_worker_and_its_pulled_model_is_self_contained(
    tmp_path, corpus, steno_directory, from_recogniser
):
    steno_copy = shutil.copytree(steno_directory, tmp_path / "job/steno")
    settings = make_init_keys(steno_copy) | ADAPTER_KEYS
    settings |= {"model.from_recogniser": from_recogniser, "train.adam_eps": 1e-3, "train.checkpoint_every_updates": 1}
    if from_recogniser == "states":
        settings["model.fuse"] = ["log-mel"]
    reference_job = LocalJob(tmp_path / "job/reference", corpus, settings)
    reference_job.run()
    job = LocalJob(tmp_path / "job/interrupted", corpus, settings)
    assert KILLED_EXIT_CODE in job.run(worker_setup=faults.kill_before_update(3))
    job.run(worker_count=2, zero_stage=3)
    weights = job.load_checkpoint().weights
    torch.testing.assert_close(weights, reference_job.load_checkpoint().weights, atol=1e-5, rtol=0)

    initial_weight = panurge_models.load(steno_copy, device="cpu").head.proj_in.weight
    weight_change = weights["head.adapter.recogniser.proj_in.weight"] - initial_weight
    assert weight_change.abs().max() < 0.02
    assert weight_change.any() == (from_recogniser == "states")

    model_directory = pull_model(job, tmp_path / "model")
    expected_hypotheses = read_stored_hypotheses(job)
    shutil.rmtree(tmp_path / "job")
    assert decode_test_split(model_directory, corpus) == expected_hypotheses


def test_joint_decoding_rescores_the_same_trial_and_applies_to_its_pulled_model(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, ADAPTER_KEYS)
    job.run()
    trial_id = job.trial_id
    decoder_only_hypotheses = read_stored_hypotheses(job)

    job.run("decode.ctc_weight=0.5")
    assert job.trial_id == trial_id
    assert read_stored_hypotheses(job) != decoder_only_hypotheses
    assert decode_test_split(pull_model(job, tmp_path / "model"), corpus) == read_stored_hypotheses(job)


def test_speech_llm_inherits_the_tuned_encoder_of_a_steno_and_not_the_reverse(tmp_path, corpus, encoder, text_model):
    steno_settings = {
        "model.encoder": encoder(),
        "train.freeze_encoder_updates": 0,
        "train.max_updates": 2,
        "train.encoder_learning_rate": 1e-2,
    }
    steno_job = make_steno_job(tmp_path, corpus, steno_settings)
    steno_job.run()
    llm_settings = make_llm_keys(text_model()) | make_init_keys(steno_job.name)
    llm_job = LocalJob(tmp_path, corpus, llm_settings | {"name": "llm", "train.max_updates": 1})
    llm_job.run()

    steno = panurge_models.load(pull_model(steno_job, tmp_path / "pulled-steno"))
    speech_llm = panurge_models.load(pull_model(llm_job, tmp_path / "pulled-llm"))
    torch.testing.assert_close(speech_llm.encoder.state_dict(), steno.encoder.state_dict(), atol=0, rtol=0)
    assert decode_test_split(speech_llm.directory, corpus) == read_stored_hypotheses(llm_job)
    with pytest.raises(InputError, match="a steno cannot start from a speech_llm"):
        steno_job.make_plan("name=back", "model.init_from=llm")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.init_from=null", "model.encoder=log-mel", "model.from_recogniser=units"], "names no Sténo"),
        (["model.from_recogniser=encoder", "model.recogniser_dropout=0.2"], "has no recogniser"),
        (["model.from_recogniser=units", "model.ctc_weight=0.3"], "reads only a recogniser's units"),
        (["model.encoder=someone/else"], "differs from the model that init_from names"),
        (["decode.ctc_weight=0.3"], "for a translator with model.translation_ctc_weight"),
        (["model.ctc_weight=0.5", "model.translation_ctc_weight=0.5"], "must be below 1"),
    ],
)
def test_invalid_or_ineffective_key_is_rejected(tmp_path, corpus, steno_directory, overrides, message):
    with pytest.raises(InputError, match=message):
        LocalJob(tmp_path, corpus, make_init_keys(steno_directory)).make_plan(*overrides)
