"""Builds the encoder and the head of a model from their specifications."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from panurge.data.shards.input_cache import fetch_input
from panurge.storage.base import Store
from panurge_models.encoders.base import Encoder
from panurge_models.encoders.loading import load_encoder
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.inference.bundle import download_part
from panurge_models.model import Head, build_head
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import ModelSettings


def fetch_encoder_directory(spec: EncoderSpec, store: Store) -> Path:
    """Return the local directory of the encoder's weights, downloading them from the Hub or `store` if necessary."""
    if not spec.has_weights:
        return Path()
    if spec.hub_id:
        return download_snapshot(spec.hub_id, spec.revision)
    return fetch_input(store, spec.revision)


def fetch_part_directories(parts: Mapping[str, Pretrained], store: Store) -> dict[str, Path]:
    """Return the local directory of each pretrained part, by role, downloading it if necessary."""
    return {
        role: download_part(role, part) if part.hub_id else fetch_input(store, part.revision)
        for role, part in parts.items()
    }


@dataclass
class ModelFactory:
    """Builds modules with pretrained or random weights. Nothing is downloaded until a module needs it."""

    settings: ModelSettings
    encoder_spec: EncoderSpec
    parts: Mapping[str, Pretrained]
    vocabulary: dict[str, bytes]
    store: Store
    local_directories: tuple[Path, dict[str, Path]] | None = None
    """The encoder's directory and those of `parts`, if they are already on this machine."""

    @cached_property
    def _part_directories(self) -> dict[str, Path]:
        if self.local_directories:
            return self.local_directories[1]
        return fetch_part_directories(self.parts, self.store)

    def load_encoder(self) -> Encoder:
        if self.local_directories:
            directory = self.local_directories[0]
        else:
            directory = fetch_encoder_directory(self.encoder_spec, self.store)
        return load_encoder(self.encoder_spec, directory, self._part_directories)

    def build_head(self) -> Head:
        """Build the head, whose random weights come from torch's global generator."""
        return build_head(
            self.settings.with_part_directories(self._part_directories), self.encoder_spec, self.vocabulary
        )
