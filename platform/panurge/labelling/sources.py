"""The inputs of a labelling job: raw recordings, or the training utterances of a corpus."""

from dataclasses import dataclass
from typing import NamedTuple

from panurge.data.executors import MapFunction
from panurge.data.shards.audio_loading import Cut
from panurge.data.shards.checksums import UNREADABLE_DIGEST, compute_cached_digests
from panurge.data.types import MAX_UTTERANCE_COUNT, Utterance
from panurge.storage.filesystem import MEDIA_EXTENSIONS, Directory, FileStamps, read_file_size
from panurge.storage.hashing import compute_value_digest
from panurge_models.errors import InputError

DIGEST_LENGTH = 20


@dataclass(frozen=True, slots=True)
class Source:
    """A span of audio to label, identified by its content."""

    key: str
    """A hash of the file's content and of the span, so it survives a move or a rename."""
    utterance: Utterance
    """For a raw recording, the whole file."""
    file_digest: str

    @property
    def cut(self) -> Cut:
        return Cut.from_utterance(self.utterance)


class IdentifiedSources(NamedTuple):
    sources: list[Source]
    """Without duplicates."""
    missing: list[Utterance]
    """The utterances whose audio file is missing."""


def list_recordings(uri: str, output_uri: str) -> list[Utterance]:
    """Return one utterance for each media file at or under `uri`, except the job's own clips under `output_uri`."""
    if read_file_size(uri) is not None:
        file_uris = [uri]
    else:
        directory = Directory(uri)
        file_uris = [
            directory.get_file_uri(name) for name in directory.walk() if name.lower().endswith(MEDIA_EXTENSIONS)
        ]
    file_uris = [file_uri for file_uri in file_uris if not file_uri.startswith(f"{output_uri}/")]
    if not file_uris:
        raise InputError(f"{uri} is not a directory, or has no audio or video file ({', '.join(MEDIA_EXTENSIONS)}).")
    if len(file_uris) > MAX_UTTERANCE_COUNT:
        raise InputError(
            f"{uri} has {len(file_uris):,} recordings, and the limit is {MAX_UTTERANCE_COUNT:,}. "
            "Split it into several jobs."
        )
    return [Utterance(file_uri, file_uri, location=file_uri) for file_uri in file_uris]


def identify_sources(utterances: list[Utterance], file_stamps: FileStamps, executor: MapFunction) -> IdentifiedSources:
    """Hash the audio files of `utterances` on `executor`, and keep the first utterance of each distinct content."""
    file_digests = compute_cached_digests(file_stamps, executor)
    sources: dict[str, Source] = {}
    missing = []
    for utterance in utterances:
        file_digest = file_digests[utterance.audio]
        if file_digest == UNREADABLE_DIGEST:
            missing.append(utterance)
            continue
        _, *span = Cut.from_utterance(utterance)
        key = compute_value_digest([file_digest, *span], DIGEST_LENGTH)
        sources.setdefault(key, Source(key, utterance, file_digest))
    return IdentifiedSources(list(sources.values()), missing)
