"""Uploads the corpora, encoders, models and language models that only the submitting machine has to the store."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from panurge.config.configuration import Configuration
from panurge.config.loading import LoadedJob
from panurge.data.shards.checksums import compute_files_digest
from panurge.planning.data_preparation import Preparer
from panurge.planning.datasets import DatasetBuilder
from panurge.planning.input_directories import CORPUS_ADAPTER, CORPUS_FILE, StagedInput, format_split_key
from panurge.reports.console import progress
from panurge.results.store_keys import get_input_prefix
from panurge.storage.base import Store
from panurge.storage.cache_eviction import open_scratch_directory, translate_cache_errors
from panurge.storage.hashing import compute_file_digest, compute_value_digest
from panurge.storage.manifest import has_manifest, upload_with_manifest
from panurge_models.pretrained.model_files import CONFIG_FILE
from panurge_models.pretrained.references import PartReference
from panurge_models.steno import lm_files


class PathReference(NamedTuple):
    """The first job key that names a path, and the configuration that has that key."""

    key: str
    configuration: Configuration


def upload_input(store: Store, digest: str, files: Mapping[str, Path]) -> str:
    """Upload `files` as the input `digest`, unless `store` has it. Return `digest`."""
    prefix = get_input_prefix(digest)
    if not has_manifest(store, prefix):
        upload_with_manifest(store, prefix, files)
    return digest


def upload_input_bytes(store: Store, name: str, data: bytes) -> str:
    """Upload an input that consists of one file, `name`, and return its digest."""
    with open_scratch_directory() as directory:
        path = directory / name
        with translate_cache_errors():
            path.write_bytes(data)
        return upload_input(store, compute_value_digest({name: compute_file_digest(path)}), {name: path})


def find_input_directories(loaded: LoadedJob) -> dict[str, PathReference]:
    """Return the local paths that any stage of any configuration of `loaded` names."""
    references: dict[str, PathReference] = {}
    for last_stage in loaded.configurations:
        for stage in last_stage.chain:
            for key, paths in _list_paths_by_key(stage).items():
                for path in paths:
                    if path and Path(path).is_absolute():
                        references.setdefault(path, PathReference(key, stage))
    return references


def filter_existing_paths(paths: Collection[str]) -> list[str]:
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - `Path.exists` raises without permission


def stage_inputs(loaded: LoadedJob, preparer: Preparer, paths: Collection[str]) -> dict[str, StagedInput]:
    """Upload the input directories of `loaded` that are in `paths`, unless the store has them already."""
    staged_inputs = {}
    for path, reference in find_input_directories(loaded).items():
        if path not in paths:
            continue
        progress.print(f"Storing {path}")
        if reference.key.startswith("data."):
            staged_inputs[path] = _stage_corpus(loaded, preparer, path)
        else:
            files = _list_model_files(reference.key, preparer.store, Path(path))
            staged_inputs[path] = StagedInput(digest=upload_input(preparer.store, compute_files_digest(files), files))
    return staged_inputs


def _list_paths_by_key(stage: Configuration) -> dict[str, list[str | None]]:
    data = stage.job.data
    model = stage.job.model
    paths_by_key: dict[str, list[str | None]] = {
        "data.corpus": [entry.path for entry in data.corpora],
        "data.dev": [data.dev],
        "data.test": [test.path for test in data.test or ()],
        "decode.lm": [stage.job.decode.lm],
    }
    if model.init_from:
        paths_by_key["model.init_from"] = [model.init_from]
    else:
        paths_by_key["model.encoder"] = [model.encoder]
    for part in model.parts.values():
        paths_by_key.setdefault(part.key, []).append(part.name)
    return paths_by_key


def _list_model_files(key: str, store: Store, directory: Path) -> dict[str, Path]:
    """Return the files of `directory` that Panurge reads for the job key `key`. It may hold unrelated files too."""
    if key == "decode.lm":
        lm_files.read_lm_config(directory)  # raises if this is not a language model
        return lm_files.list_stored_files(directory) | {lm_files.CONFIG_FILE: directory / lm_files.CONFIG_FILE}
    # This module imports torch, which a job without a local model does not need on the submitting machine.
    from panurge.planning.model_sources import resolve_pretrained_encoder, resolve_text_model, resolve_trained_model

    if key == "model.init_from":
        source = resolve_trained_model(str(directory), store)
        part_paths = [path for part in source.parts.values() if not part.pin.hub_id for path in part.files.values()]
        paths = [directory / CONFIG_FILE, *part_paths]
        return source.files | {path.relative_to(directory).as_posix(): path for path in paths}
    if key not in ("model.encoder", "model.fuse"):
        return resolve_text_model(PartReference(key, str(directory), None)).files
    files = resolve_pretrained_encoder(PartReference(key, str(directory), None, "last")).files
    tokenizer_path = directory / "tokenizer.json"
    return files | ({tokenizer_path.name: tokenizer_path} if tokenizer_path.is_file() else {})


def _stage_corpus(loaded: LoadedJob, preparer: Preparer, path: str) -> StagedInput:
    """Prepare every split of the corpus at `path` that the job uses, and upload the corpus' list of utterances."""
    builder = DatasetBuilder(preparer)
    fingerprints = {}
    for last_stage in loaded.configurations:
        for stage in last_stage.chain:
            data = stage.job.data
            # In reverse, so that a fault in dev or test is reported before train is decoded.
            splits = [
                builder.load_split(data, split_path, split, first)
                for split_path, split, first in reversed(data.list_splits(stage is last_stage))
                if split_path == path
            ]
            for corpus_split, prepared in zip(splits, builder.prepare_audio(splits, data), strict=True):
                fingerprints[format_split_key(corpus_split.split, len(corpus_split.utterances))] = prepared.fingerprint
    digest = upload_input_bytes(preparer.store, CORPUS_FILE, CORPUS_ADAPTER.dump_json(builder.corpora[path]))
    return StagedInput(digest=digest, splits=fingerprints)
