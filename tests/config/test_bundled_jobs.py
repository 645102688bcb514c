"""Every job and search space in the repository is valid, and trains.

For training, only sizes change: a tiny model replaces each pretrained one, the tone corpus replaces each corpus, and
every length becomes a few updates.
"""

import jsonschema
import pytest
import yaml
from ruamel.yaml import YAML

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.key_validation import find_equivalent_key
from panurge.config.loading import load_job
from panurge.config.parsing import nest_keys
from panurge.config.recipe import make_recipe
from panurge.config.schema.job import build_json_schema
from panurge.config.search_space import list_axis_values
from panurge.results.records import read_job, read_trials
from tests.support.recipes import JOB_PATHS, ROOT, SEARCH_SPACE_PATHS, make_search_space_arguments
from tests.support.steno import TEXT_WIDTH
from tests.support.trials import LocalJob

# By the last component of a key.
SMALL_VALUES = {
    "effective_batch": 4,
    "effective_batch_seconds": 2.2,
    "max_updates": 3,
    "max_epochs": 0.45,
    "min_seconds": 0.1,
    "width": 24,
    "text_width": TEXT_WIDTH,
    "average_checkpoints": 2,
}
# Keys that are added, so that they are made small even where a job leaves them at their defaults.
WIDTH_KEYS_BY_KIND = {
    "translator": {"model.decoder.width": 24},
    "steno": {"model.reader.width": 24, "model.reader.text_width": 0},
    "speech_llm": {},
}
DROPPED_KEY_PREFIXES = ("sweep", "report", "cluster", "model.encoder_revision", "data.test", "data.dev")
STENO_DEFAULT_VOCABULARY = 30_000
TONE_CORPUS_VOCABULARY = 22


def get_file_name(path):
    return path.name


@pytest.fixture(scope="module")
def schema_validator():
    schema = build_json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", [*JOB_PATHS, *ROOT.glob("platform/**/demo.yaml")], ids=get_file_name)
def test_bundled_job_is_valid(schema_validator, path):
    def read_sibling_model_settings(name, storage):
        sibling = load_job(path.with_name(f"{name}.yaml"), on_cluster=True).resolve(read_initial_model_settings)
        return sibling.job.model.to_record()

    schema_validator.validate(YAML(typ="safe").load(path))
    loaded = load_job(path, on_cluster=path in JOB_PATHS).resolve(read_sibling_model_settings)
    for configuration in loaded.configurations:
        for stage in configuration.chain:
            assert make_recipe(stage, updates_per_epoch=5000, precision="bf16").max_updates > 0


@pytest.mark.parametrize("path", SEARCH_SPACE_PATHS, ids=get_file_name)
def test_bundled_search_space_is_valid(path):
    job_path, overrides = make_search_space_arguments(path)
    loaded = load_job(job_path, overrides, on_cluster=True).resolve(read_initial_model_settings)
    assert len(loaded.configurations) > 1


def read_last_configuration(path, overrides):
    """Return the flat keys of the job at `path`, with the last value of each sweep axis."""
    job_file = load_job(path, overrides)
    assert job_file.mistakes == []
    settings = {key: entry.value for key, entry in job_file.entries.items()}
    for axis in job_file.axes.values():
        for key, value in list_axis_values(axis)[-1].items():
            assert not key.startswith(DROPPED_KEY_PREFIXES), f"the swept key {key} would be dropped"
            settings.pop(find_equivalent_key(key), None)
            settings[key] = value
    if "always" in settings.values():
        settings.pop("train.encoder_learning_rate", None)
    return settings


@pytest.fixture(scope="module")
def shrink_value(corpus, encoder, gemma, text_model):
    """Return a function that gives the small replacement for the value of a key."""
    encoders_by_name_part = {"Pantagrue": encoder("pantagruel"), "whisper": encoder("whisper"), "gemma": gemma}

    def get_small_value(key, value):
        name = key.rpartition(".")[2]
        if name == "encoder":
            return next(str(path) for name_part, path in encoders_by_name_part.items() if name_part in value)
        if name in ("llm", "text_decoder"):
            return str(text_model("llama" if name == "llm" else "t5"))
        if name == "encoder_layer":
            return [0, 2] if isinstance(value, list) else 2
        if name == "vocabulary":
            return None if value == STENO_DEFAULT_VOCABULARY else TONE_CORPUS_VOCABULARY
        if name == "corpus":
            return [str(corpus)] if isinstance(value, list) else str(corpus)
        if name not in SMALL_VALUES and name.endswith(("_updates", "_epochs")) and value not in (0, "always"):
            return 1 if name.endswith("updates") else 0.1
        return {} if value == {} else SMALL_VALUES.get(name, value)

    return get_small_value


@pytest.fixture(scope="module")
def train_small_job(tmp_path_factory, corpus, shrink_value):
    """Return a function that trains a small version of a job. They share a store, so a common stage trains once."""
    directory = tmp_path_factory.mktemp("bundled_jobs")

    def train_job(path, overrides=()):
        settings = read_last_configuration(path, overrides)
        kind = settings["model.kind"]
        if initial_job_name := settings.get("model.init_from"):
            train_job(path.with_name(f"{initial_job_name}.yaml"))
        if not settings.get("model.text_decoder"):
            settings = WIDTH_KEYS_BY_KIND[kind] | settings
        settings = {
            key: shrink_value(key, value) for key, value in settings.items() if not key.startswith(DROPPED_KEY_PREFIXES)
        }
        settings.pop("train.eval_every_epochs", None)
        settings["train.eval_every_updates"] = 2
        settings["decode.beam_size"] = None if kind == "steno" else 1

        job = LocalJob(directory, corpus, {"name": settings["name"]})
        job.path.write_text(yaml.dump(nest_keys(settings | {"storage": job.storage}), sort_keys=False))
        job.run("cluster.micro_batch_seconds=9")
        records = read_trials(job.store, read_job(job.store, job.name).last_run_trial_ids)
        assert records
        for record in records.values():
            assert record.status == "finished"
            assert record.updates >= 2
            assert not record.skipped_updates
        return job.read_report()

    return train_job


@pytest.mark.slow
@pytest.mark.parametrize("path", JOB_PATHS, ids=get_file_name)
def test_bundled_job_trains(train_small_job, path):
    assert train_small_job(path).succeeded


@pytest.mark.slow
@pytest.mark.parametrize("path", SEARCH_SPACE_PATHS, ids=get_file_name)
def test_bundled_search_space_trains(train_small_job, path):
    assert train_small_job(*make_search_space_arguments(path)).succeeded
