import re

import pytest

from panurge_models.errors import InputError
from tests.support.recipes import TRANSLATOR_JOB


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("train:\n  warmup_update: 5", 7, "Did you mean train.warmup_updates?"),
        ("train:\n  dropout: 0.1", 7, "Did you mean model.dropout?"),
        ("train:\n  batch_size: 8", 7, "train.effective_batch"),
        ("train:\n  gradient_accumulation: 8", 7, "train.effective_batch"),
        ("train:\n  max_updates: 1\n  max_updates: 2", 8, "already set on line 7"),
        ("train: {max_updates: 1}\ntrain.max_updates: 2", 7, "already set on line 6"),
        ("train:\n  max_updates: 1\n  max_epochs: 2", 7, "set the same quantity"),
        ("train:\n  max_updates: many", 7, "must be a whole number"),
        ("train:\n  max_updates: true", 7, "must be a whole number"),
        ("train:\n  learning_rate: 0,001", 7, "decimal point"),
        ("train:\n  learning_rate: .nan", 7, "finite"),
        ("train:\n  learning_rate: [1, 2]", 7, "sweep.space"),
        ("train:\n  precision: half", 7, "'bf16'"),
        ("train:\n\tmax_updates: 1", 7, "not tabs"),
        ("train: 5", 6, "is a section"),
        ("  trust_remote_code: yes", 6, "true and false"),
        ("  decoder: {heads: 7}", 6, "does not divide"),
        ("train:\n  hold_updates: 5", 7, "only three_stage"),
        ("train:\n  freeze_encoder_updates: always\n  encoder_learning_rate: 1e-5", 8, "always frozen"),
        ("decode: {beam_size: 1, length_penalty: 2}", 6, "has no effect"),
        ("cluster: {zero_stage: 4}", 6, "less than or equal to 3"),
        ("sweep: {seeds: [1, 1]}", 6, "listed twice"),
        ("sweep:\n  space:\n    model.dropout: [0.1, 7]", 8, "less than 1"),
        ("sweep:\n  space:\n    model.dropot: [0.1]", 8, "Did you mean model.dropout?"),
        ("sweep:\n  space:\n    data.segmentation: [utterance, sentence_like]", 8, "cannot be compared"),
        ("sweep:\n  space: nowhere.yaml", 7, "not a file"),
        ("sweep:\n  space:\n    train.max_updates: [1]\n    train.max_epochs: [2]", 9, "already swept"),
        ("sweep:\n  space:\n    train.clip_norm: [1]\n    train: [{clip_norm: 2}]", 9, "already swept"),
        ("sweep:\n  space:\n    train: [{max_updates: 5, max_epochs: 3}]", 8, "set the same quantity"),
        ("train: {max_updates: 9, freeze_encoder_updates: 9, encoder_learning_rate: 1}", 6, "still frozen"),
        ("train: {max_updates: 9, warmup_updates: 9, schedule: cosine}", 6, "no time for the cosine decay"),
        ("train: {warmup_updates: 0}", 6, "set train.schedule to cosine"),
        ("  init_from: mine", 6, "Give the trial's id"),
        ("extends: job.yaml", 6, "leads back"),
        ("storage: gs://bucket", 6, "neither a directory nor"),
        ("train: !!python/object/apply:os.getcwd []", 6, "not valid YAML"),
    ],
)
def test_error_gives_the_file_the_line_and_the_fix(load_job_text, text, line, message):
    with pytest.raises(InputError, match=rf"job.yaml:{line}: .*{re.escape(message)}"):
        load_job_text(TRANSLATOR_JOB + text)


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("train.lr=1", "the override train.lr=1: unknown key .* train.learning_rate"),
        ("train.max_updates", "write KEY=VALUE"),
        ("model.kind=stenno", "must be translator or steno"),
        ("model.kind=null", "model.kind is missing"),
        ("model.encoder=null", "model.encoder is missing"),
        ('model.dropout="0.1"', "Remove its quotes"),
        ("data.corpus=[{path: ., repeat: 0}]", "repeat is wrong"),
        ("data.corpus=[]", "data.corpus must be"),
        ("data.corpus=[https://host/corpus]", "a directory or an s3:// prefix"),
        ("cluster.kernels=fastest", "cluster.kernels must be"),
        ("report.currency=USD", "there is no report.gpu_hour_price"),
    ],
)
def test_invalid_override_is_rejected(load_job_text, override, pattern):
    with pytest.raises(InputError, match=pattern):
        load_job_text(TRANSLATOR_JOB, override)


def test_required_key_that_is_absent_from_the_file_is_named(load_job_text):
    with pytest.raises(InputError, match=r"job.yaml:1: model.encoder is missing"):
        load_job_text(TRANSLATOR_JOB.replace("  encoder: org/encoder\n", ""))


def test_sweep_over_the_trial_limit_is_rejected(load_job_text):
    sweep = f"sweep: {{seeds: {list(range(101))}, space: {{train.max_updates: {list(range(1, 101))}}}}}"
    with pytest.raises(InputError, match="10000 trials"):
        load_job_text(TRANSLATOR_JOB + sweep)


def test_key_that_only_some_configurations_use_creates_no_duplicates(load_job_text):
    sweep = "sweep: {space: {train.schedule: [cosine, three_stage], train.hold_updates: [1, 2]}}"
    configurations = load_job_text(TRANSLATOR_JOB + sweep).configurations
    swept_values = [list(configuration.swept_values.values()) for configuration in configurations]
    assert swept_values == [["cosine"], ["three_stage", 1], ["three_stage", 2]]
