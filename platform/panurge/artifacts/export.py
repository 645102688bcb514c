"""Exports a trial's model as a directory that needs neither the job nor the store."""

import shutil
from pathlib import Path
from typing import Any

from panurge.artifacts.selection import TrialSelection, select_ensemble_members
from panurge.data.row_hashes import RowHashes
from panurge.reports.formatting import format_model_updates
from panurge.results.metrics import METRIC_NAMES
from panurge.results.records import read_scores
from panurge.results.schemas import ConfigurationRecord, ScoresRecord, TrialRecord
from panurge.results.store_keys import get_input_prefix, get_vocabulary_prefix
from panurge.results.training_counts import describe_left_out, read_training_counts
from panurge.storage.base import Store
from panurge.storage.cache_eviction import open_scratch_directory
from panurge.storage.hashing import compute_file_digest, compute_value_digest
from panurge.storage.local import create_directory_atomically
from panurge.storage.manifest import download_verified, has_manifest
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.inference import bundle
from panurge_models.kinds import KINDS, Kind
from panurge_models.pretrained.model_files import CONFIG_FILE, ENCODER_CODE_DIRECTORY, WEIGHTS_FILE, list_code_files
from panurge_models.pretrained.references import TEXT_MODEL_ROLE, Pretrained
from panurge_models.records import Lineage, Record
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.steno.hub_config import build_hub_config
from panurge_models.steno.settings import StenoSettings

# Functions import the modules that need torch themselves: listing a store, and most exports, do not load it.


class ExportedResults(Record):
    """The contents of a pulled model's results.json."""

    trial: str
    seed: int
    status: str
    update: int | None
    averaged: list[int] = []
    scores: ScoresRecord | None
    data: dict[str, Any]
    recipe: dict[str, Any]
    job: dict[str, Any]
    versions: dict[str, str]


def export_model(store: Store, selection: TrialSelection, destination: Path, standalone: bool = False) -> None:
    """Atomically write the selected model to `destination`. With `standalone`, include its weights from the Hub."""
    with create_directory_atomically(destination) as directory:
        _write_model(store, selection.trial, selection.configuration, directory, standalone)


def export_ensemble(
    store: Store, selection: TrialSelection, destination: Path, standalone: bool = False
) -> list[TrialRecord]:
    """Atomically write every finished seed of the selected configuration to `destination`, and return those trials."""
    trials = select_ensemble_members(store, selection)
    member_names = [f"seed-{trial.seed}" for trial in trials]
    with create_directory_atomically(destination) as directory:
        for name, trial in zip(member_names, trials, strict=True):
            (directory / name).mkdir()
            _write_model(store, trial, selection.configuration, directory / name, standalone)
        config = bundle.read_config(directory / member_names[0]).model_copy(update={"members": member_names})
        (directory / CONFIG_FILE).write_bytes(config.to_bytes())
        card = (
            f"# An ensemble of {len(member_names)} Panurge models\n\n"
            f"Each of {', '.join(member_names)} is a complete model, with its card and scores. "
            f"`panurge evaluate` scores them together.\n\n{_format_usage(config)}"
        )
        (directory / bundle.MODEL_CARD_FILE).write_text(card, encoding="utf-8")
    return trials


def get_stored_lineage(store: Store, trial: TrialRecord) -> Lineage:
    """Return the trial's lineage, without the training sets whose hashes the store no longer has."""
    digests = [digest for digest in trial.lineage.training_sets if has_manifest(store, get_input_prefix(digest))]
    is_complete = trial.lineage.is_complete and digests == trial.lineage.training_sets
    return Lineage(training_sets=digests, is_complete=is_complete)


def write_bundle(
    store: Store,
    trial: TrialRecord,
    directory: Path,
    decode: DecodeSettings,
    standalone: bool,
    output_language: str | None = None,
    redact_lineage: bool = True,
) -> None:
    """Write the config, weights, vocabulary, pretrained parts and lineage of the model of `trial` to `directory`.

    Args:
        decode: The model's default decoding settings.
        standalone: Include pretrained weights that could be downloaded from the Hub.
        output_language: The language of the model's outputs.
        redact_lineage: Omit the hashes from which training texts could be recovered. Pass False only for a
            directory that users do not share.
    """
    encoder = trial.encoder
    settings = trial.settings
    download_verified(store, trial.model_prefix, directory, file_names=[WEIGHTS_FILE])
    download_verified(store, get_vocabulary_prefix(trial.id), directory, file_names=settings.vocabulary_files)
    tuned_tensor_names = [name for name in bundle.read_tensor_names(directory) if name.startswith("encoder.")]

    # A checkpoint has only the encoder tensors that were trained.
    is_unfrozen = trial.model_update > trial.recipe["freeze_encoder_updates"]
    has_full_encoder = is_unfrozen and trial.recipe.get("tune_encoder_layers", "all") == "all"
    includes_encoder = encoder.has_weights and (has_full_encoder or standalone or not encoder.hub_id)
    if includes_encoder and encoder.is_published_with_code:
        _copy_encoder_code(store, encoder, directory)
    pretrained_tensors = _read_pretrained_tensors(store, encoder) if includes_encoder and not has_full_encoder else {}
    _merge_weights(directory, KINDS[settings.kind], pretrained_tensors)

    config = bundle.BundleConfig(
        model=trial.model,
        encoder=encoder.model_copy(update={"hub_id": None}) if includes_encoder else encoder,
        parts={role: _export_part(store, trial, role, directory, standalone) for role in trial.parts},
        decode=decode,
        lineage=_write_lineage(store, trial, directory, redact_lineage),
        output_language=output_language,
        **{key: trial.data[key] for key in ("segmentation", "block_seconds") if key in trial.data},
        **(build_hub_config(settings, encoder, tuned_tensor_names) if isinstance(settings, StenoSettings) else {}),
    )
    (directory / CONFIG_FILE).write_bytes(config.to_bytes())


def _write_model(
    store: Store, trial: TrialRecord, configuration: ConfigurationRecord, directory: Path, standalone: bool
) -> None:
    """Write the bundle of `trial`, with its language model, results and model card."""
    decode = DecodeSettings(**configuration.job["decode"] | {"lm": None})
    write_bundle(store, trial, directory, decode, standalone, configuration.output_language)
    if configuration.decode:
        lm_directory = directory / lm_files.LM_DIRECTORY
        _write_language_model(store, configuration.decode, configuration.lm_held_out, lm_directory)
        if standalone and configuration.decode.llm_weight:
            _include_rescoring_llm(lm_directory)

    results = ExportedResults(
        **trial.model_dump(include={"seed", "status", "data", "recipe", "versions"}),
        trial=trial.id,
        update=trial.model_update,
        averaged=trial.averaged_updates,
        scores=read_scores(store, trial.id, configuration.protocol),
        job=configuration.job,
    )
    (directory / bundle.RESULTS_FILE).write_bytes(results.to_bytes())
    data_notes = describe_left_out(read_training_counts(store, trial)) + configuration.list_lineage_caveats()
    card = _format_model_card(bundle.read_config(directory), results, data_notes)
    (directory / bundle.MODEL_CARD_FILE).write_text(card, encoding="utf-8")


def _write_lineage(store: Store, trial: TrialRecord, directory: Path, redact: bool) -> Lineage:
    """Write the hashes of each training set of `trial` to `directory`, and return their lineage."""
    stored_lineage = get_stored_lineage(store, trial)
    digests = []
    for stored_digest in stored_lineage.training_sets:
        # Unredacted hashes never enter `directory`, where a killed process would leave them.
        with open_scratch_directory() as scratch:
            download_verified(store, get_input_prefix(stored_digest), scratch)
            source_path = scratch / bundle.HASHES_FILE
            if redact:
                redacted_hashes = RowHashes.read_file(source_path).redact_texts()
                source_path = scratch / "redacted"
                redacted_hashes.write_file(source_path)
            digest = compute_value_digest({bundle.HASHES_FILE: compute_file_digest(source_path)})
            if digest in digests:  # two training sets may have the same redacted hashes
                continue
            digests.append(digest)
            target_path = bundle.get_hashes_path(directory, digest)
            target_path.parent.mkdir(parents=True)
            shutil.copyfile(source_path, target_path)
    return Lineage(training_sets=digests, is_complete=stored_lineage.is_complete)


def _export_part(store: Store, trial: TrialRecord, role: str, directory: Path, standalone: bool) -> Pretrained:
    """Copy the pretrained part `role` into `directory`, unless it stays on the Hub. Return its config.json entry."""
    part = trial.parts[role]
    if part.hub_id and not standalone:
        return part
    from panurge.training.model_factory import fetch_part_directories
    from panurge_models.pretrained.weight_files import copy_as_safetensors

    source_directory = fetch_part_directories({role: part}, store)[role]
    files = bundle.list_part_files(role, source_directory, trial.encoder)
    copy_as_safetensors(files, directory / role, is_text_model=role == TEXT_MODEL_ROLE)
    return part.model_copy(update={"hub_id": None})


def _include_rescoring_llm(lm_directory: Path) -> None:
    llm = lm_files.read_llm_reference(lm_directory)
    if llm and llm.hub_id:
        included_llm = llm.model_copy(update={"hub_id": None})
        lm_files.write_llm(lm_directory, included_llm, lm_files.resolve_llm_directory(lm_directory))


def _copy_encoder_code(store: Store, encoder: EncoderSpec, directory: Path) -> None:
    from panurge.training.model_factory import fetch_encoder_directory

    code_directory = directory / ENCODER_CODE_DIRECTORY
    code_directory.mkdir()
    for path in list_code_files(fetch_encoder_directory(encoder, store)):
        shutil.copyfile(path, code_directory / path.name)


def _read_pretrained_tensors(store: Store, encoder: EncoderSpec) -> dict[str, Any]:
    """Return the pretrained tensors of `encoder`, by their names in a checkpoint."""
    from panurge.training.model_factory import fetch_encoder_directory
    from panurge_models.encoders.loading import get_encoder_class
    from panurge_models.pretrained.weight_files import read_encoder_tensors

    weights_marker = get_encoder_class(encoder.name, encoder.config).WEIGHTS_MARKER
    tensors = read_encoder_tensors(fetch_encoder_directory(encoder, store), weights_marker)
    return {f"encoder.model.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}


def _merge_weights(directory: Path, kind: Kind, pretrained_tensors: dict[str, Any]) -> None:
    """Add the `pretrained_tensors` that the checkpoint in `directory` lacks, and rename all as `kind` requires."""
    keeps_names = all(bundle.to_bundle_tensor_name(kind, name) == name for name in bundle.read_tensor_names(directory))
    if keeps_names and not pretrained_tensors:
        return
    from safetensors.torch import load_file, save_file

    weights_path = directory / WEIGHTS_FILE
    merged_path = directory / "merged"
    tensors = pretrained_tensors | load_file(weights_path)
    save_file({bundle.to_bundle_tensor_name(kind, name): tensor for name, tensor in tensors.items()}, merged_path)
    shutil.copymode(weights_path, merged_path)
    merged_path.replace(weights_path)


def _write_language_model(store: Store, decode: DecodeSettings, held_out: list[str] | None, directory: Path) -> None:
    """Download the language model of `decode`, and configure it with the weights that the trial was scored with."""
    download_verified(store, get_input_prefix(decode.lm or ""), directory)
    weights = decode.model_dump(include={*lm_files.NGRAM_WEIGHT_KEYS, *lm_files.RESCORING_KEYS})
    config = lm_files.LmConfig(**weights, beam=decode.beam_size, held_out=held_out)
    (directory / lm_files.CONFIG_FILE).write_bytes(config.to_bytes())


def _format_model_card(config: bundle.BundleConfig, results: ExportedResults, data_notes: list[str]) -> str:
    scores = results.scores
    model_updates = format_model_updates(results.update, results.averaged)
    lines = [
        f"job: {results.job['name']}",
        f"trial: {results.trial} (seed {results.seed}, {results.status}), {model_updates}",
    ]
    pretrained_parts: dict[str, Any] = {"encoder": config.encoder, **config.parts}
    for role, part in pretrained_parts.items():
        location = f"from the Hub at revision {part.revision}" if part.hub_id else "included"
        lines.append(f"{role.replace('_', ' ')}: {part.name}, {location}")
    lines.append(f"corpus: {results.data['name']}, {config.segmentation} segments. {results.data['about']}")
    lines += data_notes
    decode = scores.decode if scores else config.decode
    lines.append(f"decoding: {decode.model_dump_json(exclude_none=True)}")
    for split, split_scores in scores.splits.items() if scores else ():
        for metric, value in split_scores.scores.items():
            signature = split_scores.signatures[metric]
            lines.append(f"{split} {METRIC_NAMES[metric]}: {value:.1f} on {split_scores.utterances} ({signature})")

    # An indented code block, so that a name or a corpus' description is not interpreted as Markdown.
    code_block = "\n".join(f"    {' '.join(line.split())}" for line in lines)
    return (
        f"# A Panurge {config.model['kind']}\n\n{code_block}\n\n"
        "These are one seed's scores, and this model was selected on dev. results.json has the full protocol.\n\n"
        + _format_usage(config)
    )


def _format_usage(config: bundle.BundleConfig) -> str:
    return f"To use it:\n\n    panurge {config.settings.purpose.command} THIS_DIRECTORY clip.wav\n"
