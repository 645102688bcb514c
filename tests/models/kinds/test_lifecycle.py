"""Kinds with a text model or fused encoders, through run, resume, pull and load."""

import json
import shutil
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file

import panurge_models
from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan
from panurge.training.devices import Gpu, Machine
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.comparison import compute_max_difference
from tests.support.outputs import decode_test_split, read_stored_hypotheses
from tests.support.steno import create_hub_snapshot, pull_model
from tests.support.text_models import DECODER_FAMILIES, make_decoder_keys, make_llm_keys, write_text_model
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

SHORT_RUN_KEYS = {"train.max_updates": 4, "train.checkpoint_every_updates": 1, "train.adam_eps": 1e-3}
UNFREEZING_KEYS = {"train.freeze_encoder_updates": 2, "train.encoder_learning_rate": 1e-3}


@dataclass(frozen=True)
class Variant:
    zero_stage: int
    text_model_family: str | None = None
    model_keys: dict = field(default_factory=dict)
    stored_tensor_marker: str | None = None
    """A substring of the name of every text model tensor in a checkpoint. None if there must be no such tensor."""
    tunes_encoder: bool = False
    fuses_encoders: bool = False


VARIANTS = {
    "frozen LLM": Variant(3, "llama", tunes_encoder=True),
    "LoRA": Variant(2, "gpt2", {"tuning": "lora", "task": "transcribe"}, "lora_"),
    "LoRA, sharded": Variant(3, "llama", {"tuning": "lora"}, "lora_"),
    "whole LLM": Variant(3, "llama", {"tuning": "whole"}, "text_model"),
    "NLLB": Variant(3, "nllb", {"ctc_weight": 0.3}, "text_model"),
    "T5 with LoRA": Variant(1, "t5", {"tuning": "lora"}, "lora_"),
    "fused": Variant(3, tunes_encoder=True, fuses_encoders=True),
}


def make_variant_settings(variant, text_model, encoder, inputs_directory):
    """Return the job keys of `variant`. Its pretrained models are copied into `inputs_directory`."""

    def copy_input(directory):
        return shutil.copytree(directory, inputs_directory / directory.name)

    settings = dict(SHORT_RUN_KEYS)
    if variant.text_model_family:
        make_keys = make_decoder_keys if variant.text_model_family in DECODER_FAMILIES else make_llm_keys
        settings |= make_keys(copy_input(text_model(variant.text_model_family)), **variant.model_keys)
    if variant.tunes_encoder:
        settings |= {"model.encoder": copy_input(encoder())} | UNFREEZING_KEYS
    if variant.fuses_encoders:
        settings["model.fuse"] = ["log-mel", str(copy_input(encoder("gemma")))]
    return settings


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_resumed_two_worker_run_matches_one_worker_and_its_pulled_model_is_self_contained(
    tmp_path, corpus, text_model, encoder, monkeypatch, record_property, variant
):
    settings = make_variant_settings(variant, text_model, encoder, tmp_path / "job/inputs")
    reference_job = LocalJob(tmp_path / "job/reference", corpus, settings)
    reference_job.run(zero_stage=0)
    job = LocalJob(tmp_path / "job/interrupted", corpus, settings)
    assert KILLED_EXIT_CODE in job.run(worker_setup=faults.kill_before_update(2))
    job.run("cluster.activation_checkpointing=true", worker_count=2, zero_stage=variant.zero_stage)

    checkpoint = job.load_checkpoint()
    expected_weights = reference_job.load_checkpoint().weights
    torch.testing.assert_close(checkpoint.weights, expected_weights, atol=1e-5, rtol=0)
    record_property("error", compute_max_difference(checkpoint.weights, expected_weights))
    assert job.read_history().gradient_norms == pytest.approx(reference_job.read_history().gradient_norms, rel=1e-4)

    text_model_names = [name for name in checkpoint.weights if "text_model" in name]
    assert bool(text_model_names) == bool(variant.stored_tensor_marker)
    for name in text_model_names:
        assert variant.stored_tensor_marker in name
        assert f"{name}/step" in checkpoint.optimizer
    assert [name for name in checkpoint.weights if "encoder.fused" in name] == []

    execute_deletion_plan(job.store, StoreInventory(job.store).plan_garbage_collection(False))
    model_directory = pull_model(job, tmp_path / "model")
    expected_hypotheses = read_stored_hypotheses(job)
    shutil.rmtree(tmp_path / "job")
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "empty"))
    assert any(expected_hypotheses)
    assert decode_test_split(model_directory, corpus) == expected_hypotheses
    assert list(model_directory.rglob("*.bin")) == []
    assert str(tmp_path) not in (model_directory / "config.json").read_text()


@pytest.mark.slow
def test_text_model_has_its_own_learning_rate(tmp_path, corpus, text_model):
    settings = make_llm_keys(text_model(), tuning="whole") | {"train.max_updates": 1, "train.weight_decay": 0}
    job = LocalJob(tmp_path, corpus, settings)
    job.run()
    weight_change = job.load_checkpoint().weights["head.text_model.model.norm.weight"] - 1
    # The size of Adam's first step is its learning rate.
    assert weight_change.abs().max() == pytest.approx(3e-4, rel=0.01)


@pytest.mark.slow
def test_frozen_text_model_runs_in_half_precision_and_checkpoints_stay_in_fp32(tmp_path, corpus, text_model):
    losses = {}
    for precision, zero_stage, worker_count in (("fp32", 0, 1), ("bf16", 3, 2)):
        settings = make_llm_keys(text_model(), tuning="lora") | {"train.precision": precision, "train.max_updates": 2}
        job = LocalJob(tmp_path / precision, corpus, settings)
        job.run(zero_stage=zero_stage, worker_count=worker_count)
        assert {tensor.dtype for tensor in job.load_checkpoint().weights.values()} == {torch.float32}
        losses[precision] = job.read_history().losses
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.02)
    assert losses["bf16"] != losses["fp32"]


@pytest.mark.slow
def test_hub_llm_is_pinned_to_its_commit_and_included_only_in_a_standalone_model(tmp_path, corpus, monkeypatch):
    snapshot = create_hub_snapshot(monkeypatch, tmp_path / "hub", "someone/llm")
    write_text_model(snapshot, "llama")
    job = LocalJob(tmp_path, corpus, make_llm_keys("someone/llm") | {"train.max_updates": 1})
    job.run(worker_setup=faults.use_hub_cache(tmp_path / "hub"))
    linked = pull_model(job, tmp_path / "linked")
    standalone = pull_model(job, tmp_path / "standalone", standalone=True)
    assert json.loads((linked / "config.json").read_text())["parts"]["text_model"]["revision"] == snapshot.name
    assert decode_test_split(linked, corpus) == read_stored_hypotheses(job)
    assert not (linked / "text_model").exists()

    # The Hub's main branch moves on, and the pinned commit disappears.
    trial_id = job.trial_id
    new_commit = "b" * 40
    snapshot.rename(snapshot.with_name(new_commit))
    (snapshot.parents[1] / "refs/main").write_text(new_commit)
    assert list(job.make_plan().trials) != [trial_id]
    assert decode_test_split(standalone, corpus) == read_stored_hypotheses(job)
    with pytest.raises(InputError, match="could not be downloaded from the Hub"):
        panurge_models.load(linked)

    (standalone / "text_model/model.safetensors").rename(standalone / "text_model/pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        panurge_models.load(standalone)


@pytest.mark.slow
def test_later_stage_or_job_can_tune_an_llm_that_was_frozen(tmp_path, corpus, text_model):
    # At this learning rate, a model keeps the output of the one that it starts from.
    negligible_training = {"learning_rate": 1e-12, "max_updates": 1}
    stages = {"projector": {}, "lora": {"model": {"tuning": "lora"}, "train": negligible_training}}
    job = LocalJob(tmp_path, corpus, make_llm_keys(text_model()) | {"stages": stages})
    job.run()
    first_stage = pull_model(job, tmp_path / "first", trial=next(iter(job.make_plan().trials)))
    expected_hypotheses = decode_test_split(first_stage, corpus)
    assert read_stored_hypotheses(job) == expected_hypotheses
    assert any("lora_" in name for name in job.load_checkpoint().weights)

    overrides = ["name=whole", "stages=null", "model=null", "model.tuning=whole", "train.max_updates=1"]
    job.run(*overrides, f"model.init_from={first_stage}", "train.learning_rate=1e-12")
    job.name = "whole"
    fully_tuned = pull_model(job, tmp_path / "whole")
    assert decode_test_split(fully_tuned, corpus) == expected_hypotheses
    assert "head.text_model.model.norm.weight" in load_file(fully_tuned / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.tuning can only change from frozen"):
        job.make_plan(*overrides, "model.init_from=tones")


@pytest.mark.slow
@pytest.mark.parametrize(("tuning", "default_rate"), [("whole", 3e-5), ("lora", 3e-4)])
def test_explicit_default_text_learning_rate_keeps_the_trial_id(tmp_path, corpus, text_model, tuning, default_rate):
    job = LocalJob(tmp_path, corpus, make_llm_keys(text_model(), tuning=tuning) | {"train.learning_rate": 3e-4})

    def list_trial_ids(rate):
        return list(job.make_plan(f"train.text_learning_rate={rate}").trials)

    default_ids = list_trial_ids("null")
    assert list_trial_ids(default_rate) == default_ids
    assert list_trial_ids(default_rate / 2) != default_ids


def plan_on_v100(directory, corpus, settings, memory_gibibytes=32):
    job = LocalJob(directory, corpus, settings | {"train.precision": None})
    return job.make_plan(machines=[Machine(4, [Gpu("V100", (7, 0), memory_gibibytes)], False)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_keys", "family", "expected_precision"), [(make_llm_keys, "llama", "fp16"), (make_decoder_keys, "t5", "fp32")]
)
def test_gpu_without_bf16_uses_fp16_unless_the_text_model_would_overflow(
    tmp_path, corpus, text_model, make_keys, family, expected_precision
):
    plan = plan_on_v100(tmp_path, corpus, make_keys(text_model(family)))
    assert [trial.stage.recipe.precision for trial in plan.trials.values()] == [expected_precision]


@pytest.mark.slow
def test_llm_that_exceeds_gpu_memory_is_rejected_in_preflight(tmp_path, corpus, text_model):
    with pytest.raises(InputError, match=r"tones.yaml:\d+: model.llm takes"):
        plan_on_v100(tmp_path, corpus, make_llm_keys(text_model()), memory_gibibytes=2e-5)


@pytest.mark.slow
def test_sweep_compares_kinds_only_if_they_have_the_same_purpose(tmp_path, corpus, text_model):
    models = [
        {"kind": "translator", "text_decoder": str(text_model("t5"))},
        {"kind": "speech_llm", "llm": str(text_model())},
    ]
    settings = make_decoder_keys(text_model("t5")) | {"model.text_decoder": None, "sweep.space": {"model": models}}
    job = LocalJob(tmp_path, corpus, settings)
    assert len(job.make_plan().trials) == 2
    with pytest.raises(InputError, match="cannot rank translation and transcription"):
        job.make_plan(
            "sweep.space=null",
            "model.kind=speech_llm",
            f"model.llm={text_model()}",
            "sweep.space.model.task=[translate, transcribe]",
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.tuning=lora"], "there is no model.text_decoder"),
        (["model.target_language=en_XX"], "there is no model.text_decoder"),
        (["train.text_learning_rate=1e-5"], "no LLM or text decoder trains"),
        (["model.text_decoder=a/b"], "model.text_decoder has its own"),
        (["model.decoder=null", "model.text_decoder=a/b", "model.lora.rank=4"], "model.tuning is whole"),
        (["model.decoder=null", "model.kind=speech_llm"], "model.llm is missing. A speech_llm model needs it"),
        (["model.fuse=[{encoder: log-mel, encoder_layer: 2}]"], "log-mel has no revision and no layers"),
        (["model.fuse=[{name: log-mel}]"], "has the keys encoder, encoder_revision, encoder_layer"),
        (["model.fuse.encoder=log-mel"], "model.fuse takes a list"),
        (["model.fuse=./absent"], "which is not a directory"),
    ],
)
def test_invalid_or_ineffective_key_is_rejected(tmp_path, corpus, overrides, message):
    with pytest.raises(InputError, match=message):
        LocalJob(tmp_path, corpus).make_plan(*overrides)


@pytest.mark.slow
def test_lora_that_peft_cannot_add_is_rejected_in_preflight(text_model, corpus, tmp_path):
    job = LocalJob(tmp_path, corpus, make_llm_keys(text_model("mixtral"), tuning="lora"))
    with pytest.raises(InputError, match=r"set model\.lora\.dropout to 0"):
        job.make_plan()
    job.run("model.lora.dropout=0", "train.max_updates=1", "decode.beam_size=1")
    assert job.read_report().succeeded
