"""Prevents a job from taking over the name of a stored job that trained on another corpus."""

from collections.abc import Iterable

import numpy as np

from panurge.config.schema.data import Data
from panurge.data.shards.dataset import PreparedSplit
from panurge.planning.planner import Candidate
from panurge.results.records import read_intact_trials
from panurge.results.schemas import CorpusSignature, JobRecord
from panurge.storage.base import Store
from panurge_models.errors import InputError

_SIGNATURE_HASH_COUNT = 32


def collect_training_splits(candidates: Iterable[Candidate]) -> dict[str, PreparedSplit]:
    """Return the train split of each corpus that any stage trains on, by the corpus' path."""
    splits: dict[str, PreparedSplit] = {}
    for candidate in candidates:
        for stage, _ in candidate.chain:
            # The dataset has one part for each repetition of a corpus.
            paths = [corpus.path for corpus in stage.configuration.job.data.corpora for _ in range(corpus.repeat)]
            splits.update(zip(paths, stage.dataset.splits["train"].parts, strict=True))
    return splits


def make_signature(split: PreparedSplit) -> CorpusSignature:
    """Return the fingerprint of `split`, and a sample of its audio hashes that identifies it after an edit."""
    has_speech = (split.samples > 0) & ~split.index["is_silent"].to_numpy()
    audio_hashes = np.unique(split.index["sound"].to_numpy()[has_speech])
    return CorpusSignature(fingerprints=[split.fingerprint], sounds=audio_hashes[:_SIGNATURE_HASH_COUNT].tolist())


def reject_name_conflict(store: Store, previous: JobRecord | None, candidates: list[Candidate]) -> None:
    """Raise unless the corpora of `candidates` are a superset or a subset of those of the stored job `previous`."""
    if previous is None:
        return
    splits = collect_training_splits(candidates)
    signatures = previous.corpora or _infer_signatures(store, previous)
    is_resegmented = previous.segmentation != candidates[0].stage.configuration.job.data.segmentation

    def is_same_corpus(path: str, stored_path: str) -> bool:
        """Accept a corpus that was moved or edited in place, but not both."""
        signature = signatures[stored_path]
        if splits[path].fingerprint in signature.fingerprints:
            return True
        if path != stored_path:
            return False
        if is_resegmented or not signature.sounds:  # the audio hashes cannot be compared
            return True
        return bool(np.isin(signature.sounds, splits[path].index["sound"]).any())

    all_are_stored = all(any(is_same_corpus(path, stored_path) for stored_path in signatures) for path in splits)
    all_are_kept = all(any(is_same_corpus(path, stored_path) for path in splits) for stored_path in signatures)
    if not all_are_stored and not all_are_kept:
        difference = "with other audio" if splits.keys() == signatures.keys() else f"not {', '.join(splits)}"
        raise InputError(
            f"The store {store.uri} has a job named {previous.name} whose corpus is {', '.join(signatures)}, "
            f"{difference}. Give this job another `name`, or run or submit it with --replace.",
            key="name",
        )


def _infer_signatures(store: Store, job: JobRecord) -> dict[str, CorpusSignature]:
    """Build signatures from the trials' fingerprints, for a job record of a format without `corpora`."""
    fingerprints = []
    for trial in read_intact_trials(store, job.last_run_trial_ids)[0].values():
        fingerprints += [*trial.inputs, *trial.data["fingerprints"].values()]
    return {
        corpus.path: CorpusSignature(fingerprints=fingerprints)
        for configuration in job.stages + job.configurations
        for corpus in Data(corpus=configuration.job["data"]["corpus"]).corpora
    }
