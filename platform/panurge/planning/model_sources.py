"""Resolves what a model is initialized from: a pretrained encoder, other pretrained parts, or a trained model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from panurge.artifacts.export import get_stored_lineage, write_bundle
from panurge.artifacts.selection import resolve_init_from
from panurge.config.configuration import Configuration
from panurge.config.error_locations import annotate_error_location
from panurge.data.shards.checksums import compute_files_digest
from panurge.data.shards.input_cache import get_cached_directory
from panurge.results.schemas import TrialRecord
from panurge.storage.base import Store
from panurge.storage.hashing import compute_value_digest
from panurge.storage.manifest import read_manifest
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.loading import describe_encoder, load_encoder
from panurge_models.encoders.spec import LOG_MEL, EncoderSpec
from panurge_models.errors import InputError
from panurge_models.inference import bundle
from panurge_models.inference.model import PulledModel
from panurge_models.ops.packed_batch import pack_waveforms
from panurge_models.pretrained.hub import download_snapshot, pin_model
from panurge_models.pretrained.model_files import WEIGHTS_FILE, list_code_files, list_encoder_files
from panurge_models.pretrained.references import TEXT_MODEL_ROLE, PartReference, Pretrained, get_fused_role
from panurge_models.settings import DecodeSettings, ModelSettings
from panurge_models.text_models.files import download_text_model, list_text_model_files
from panurge_models.text_models.loading import count_kept_parameters, load_config, load_memory_mapped_model

# Maps a path that the job names to its location on this machine.
DirectoryResolver = Callable[[str], Path]
# These families were trained in bf16, and their activations exceed the range of fp16.
_FP16_OVERFLOWING_MODEL_TYPES = ("t5", "mt5", "gemma")


@dataclass(frozen=True)
class PretrainedPart:
    """A text model or a fused encoder, with its files on this machine."""

    pin: Pretrained
    directory: Path
    files: dict[str, Path]


@dataclass(frozen=True)
class ModelSource:
    """The initial weights of a model.

    Attributes:
        directory: The local directory of the pretrained encoder, or of the model that `model.init_from` names.
        digest: The input under which the store has `files`, except `lineage_files`, for workers and `pull`. None if
            they are on the Hub.
        files: The files of `directory` that are staged for a cluster.
        parts: The other pretrained parts, by role.
        initial_settings: The settings of the model that `model.init_from` names.
        trial_id: That model's trial, unless `model.init_from` is a directory.
        lineage_files: The hashes of that model's training sets, by digest.
        is_lineage_complete: False if the hashes of some training set are missing.
    """

    encoder: EncoderSpec
    directory: Path
    digest: str | None = None
    files: dict[str, Path] = field(default_factory=dict)
    parts: dict[str, PretrainedPart] = field(default_factory=dict)
    initial_settings: ModelSettings | None = None
    trial_id: str | None = None
    lineage_files: dict[str, Path] = field(default_factory=dict)
    is_lineage_complete: bool = True

    @property
    def pins(self) -> dict[str, Pretrained]:
        return {role: part.pin for role, part in self.parts.items()}

    @property
    def part_directories(self) -> dict[str, Path]:
        return {role: part.directory for role, part in self.parts.items()}

    @property
    def inputs(self) -> dict[str, dict[str, Path]]:
        """The files of each input that is not on the Hub, by its digest."""
        inputs = {part.pin.revision: part.files for part in self.parts.values() if not part.pin.hub_id}
        if self.digest:
            inputs[self.digest] = {
                name: path for name, path in self.files.items() if path not in self.lineage_files.values()
            }
        return inputs

    @cached_property
    def text_parameter_count(self) -> int:
        text_model = self.parts.get(TEXT_MODEL_ROLE)
        return count_kept_parameters(text_model.directory) if text_model else 0

    @cached_property
    def overflows_fp16(self) -> bool:
        text_model = self.parts.get(TEXT_MODEL_ROLE)
        if text_model is None:
            return False
        return load_config(text_model.directory).model_type.startswith(_FP16_OVERFLOWING_MODEL_TYPES)

    def check_usable(self) -> None:
        """Load every weight and encode one second of silence, so that a damaged model fails before any trial starts."""
        if text_model := self.parts.get(TEXT_MODEL_ROLE):
            load_memory_mapped_model(text_model.directory)
        if self.initial_settings:
            PulledModel(self.directory, bundle.read_config(self.directory), "cpu")
        spec = self.encoder
        directory = download_snapshot(spec.hub_id, spec.revision) if spec.hub_id else self.directory
        with torch.no_grad():
            encoder = load_encoder(spec, directory, self.part_directories)
            states = encoder(pack_waveforms([np.zeros(SAMPLE_RATE)]))
        if not states.values.isfinite().all():
            raise InputError(f"{spec.name} gives states that are not finite for a second of silence.")


def resolve_model_source(
    configuration: Configuration, store: Store, resolve_directory: DirectoryResolver = Path
) -> ModelSource:
    """Download and pin every pretrained or trained model that `configuration` names."""
    model = configuration.job.model
    with annotate_error_location(configuration, "model.init_from", "model.encoder"):
        if model.init_from:
            source = resolve_trained_model(model.init_from, store, resolve_directory)
        else:
            encoder = PartReference("model.encoder", model.encoder, model.encoder_revision, model.encoder_layer)
            source = resolve_pretrained_encoder(encoder, resolve_directory)
    if source.initial_settings and source.initial_settings.kind == model.kind:  # it brings its own parts
        return source

    parts = {}
    fused_specs = []
    for role, reference in model.parts.items():
        with annotate_error_location(configuration, reference.key):
            if role == TEXT_MODEL_ROLE:
                parts[role] = resolve_text_model(reference, resolve_directory)
                continue
            fused_source = resolve_pretrained_encoder(reference, resolve_directory)
        spec = fused_source.encoder
        fused_specs.append(spec)
        if spec.has_weights:
            pin = Pretrained(name=spec.name, hub_id=spec.hub_id, revision=spec.revision)
            parts[role] = PretrainedPart(pin, fused_source.directory, fused_source.files)
    return replace(source, encoder=source.encoder.model_copy(update={"fused": fused_specs}), parts=parts)


def resolve_pretrained_encoder(reference: PartReference, resolve_directory: DirectoryResolver = Path) -> ModelSource:
    if reference.name == LOG_MEL:
        return ModelSource(describe_encoder(LOG_MEL, Path(), None, LOG_MEL, "last"), Path())
    # Which files make up a local encoder depends on its spec, so its digest is computed below.
    pin, directory = pin_model(reference.name, reference.revision, lambda _: "", resolve_directory=resolve_directory)
    spec = describe_encoder(pin.name, directory, pin.hub_id, pin.revision, reference.layer)
    if pin.hub_id:
        return ModelSource(spec, directory)
    files = list_encoder_files(directory, spec.is_published_with_code)
    digest = compute_files_digest(files)
    return ModelSource(spec.model_copy(update={"revision": digest}), directory, digest, files)


def resolve_text_model(reference: PartReference, resolve_directory: DirectoryResolver = Path) -> PretrainedPart:
    pin, directory = pin_model(
        reference.name,
        reference.revision,
        lambda directory: compute_files_digest(list_text_model_files(directory)),
        download_text_model,
        resolve_directory,
    )
    return PretrainedPart(pin, directory, list_text_model_files(directory))


def resolve_trained_model(init_from: str, store: Store, resolve_directory: DirectoryResolver = Path) -> ModelSource:
    """Resolve `model.init_from`. A job's or a trial's model is first exported to the node's cache."""
    trial = resolve_init_from(init_from, store.uri)
    if isinstance(trial, Path):
        trial_id = None
        directory = resolve_directory(init_from)
    else:
        trial_id = trial.id
        directory = _export_to_cache(store, trial)
    config = bundle.read_config(directory)
    if config.members:
        raise InputError(f"{init_from} is an ensemble. Start from one of its models, such as {config.members[0]}.")

    # The digest of these files is hashed into trial ids, so it covers neither the config nor the lineage.
    paths = [directory / name for name in (WEIGHTS_FILE, *config.settings.vocabulary_files)]
    if config.encoder.is_published_with_code and not config.encoder.hub_id:
        paths += list_code_files(directory)
    files = {path.relative_to(directory).as_posix(): path for path in paths}
    digest = compute_files_digest(files)
    parts = _resolve_bundled_parts(directory, config)

    lineage_files = bundle.find_lineage_files(directory, config.lineage)
    for expected_digest, path in lineage_files.items():
        if compute_files_digest({bundle.HASHES_FILE: path}) != expected_digest:
            raise InputError(f"{path} does not match its checksum. Pull the model again.")
        files[path.relative_to(directory).as_posix()] = path
    return ModelSource(
        encoder=_repin_encoder(config.encoder, digest, parts),
        directory=directory,
        digest=digest,
        files=files,
        parts=parts,
        initial_settings=config.settings,
        trial_id=trial_id,
        lineage_files=lineage_files,
        is_lineage_complete=config.lineage.is_complete and lineage_files.keys() == set(config.lineage.training_sets),
    )


def _export_to_cache(store: Store, trial: TrialRecord) -> Path:
    model_digests = read_manifest(store, trial.model_prefix).sha256
    name = compute_value_digest([trial.id, model_digests, get_stored_lineage(store, trial).model_dump()])
    export = partial(write_bundle, store, trial, decode=DecodeSettings(), standalone=False, redact_lineage=False)
    return get_cached_directory(name, export)


def _resolve_bundled_parts(directory: Path, config: bundle.BundleConfig) -> dict[str, PretrainedPart]:
    """Return the parts of the model in `directory`. One that is not on the Hub is pinned to its current files."""
    parts = {}
    for role, part_directory in bundle.resolve_part_directories(directory, config).items():
        pin = config.parts[role]
        files = bundle.list_part_files(role, part_directory, config.encoder)
        if not pin.hub_id:
            pin = pin.model_copy(update={"revision": compute_files_digest(files)})
        parts[role] = PretrainedPart(pin, part_directory, files)
    return parts


def _repin_encoder(spec: EncoderSpec, digest: str, parts: dict[str, PretrainedPart]) -> EncoderSpec:
    """Return a trained model's `spec`, pinned to its own files, which have `digest`, and to its fused `parts`."""
    fused_specs = []
    for index, fused_spec in enumerate(spec.fused):
        part = parts.get(get_fused_role(index))
        fused_specs.append(fused_spec.model_copy(update=part.pin.model_dump() if part else {}))
    is_bundled = spec.has_weights and not spec.hub_id
    return spec.model_copy(update={"fused": fused_specs, "revision": digest if is_bundled else spec.revision})
