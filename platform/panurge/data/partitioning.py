"""Creates the splits that a corpus lacks, from its audio directories or from a hash of each speaker."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from panurge.data.splits import find_split_in_name, is_split_name
from panurge.data.types import SPLITS, UNSPLIT, Corpus, Problem, Utterance
from panurge.storage.filesystem import Directory, get_basename

_HELD_OUT_FRACTION = 0.05
_MAX_HELD_OUT_UTTERANCE_COUNT = 2000
# A speaker or recording with more than this fraction of the utterances stays in train.
_MAX_HELD_OUT_GROUP_FRACTION = 0.25


def complete_splits(corpus: Corpus, directory: Directory, should_create_dev: bool) -> None:
    """Move the `UNSPLIT` rows of `corpus`, read from `directory`, into splits, and order the splits.

    With `should_create_dev`, a corpus that has only train and test gets a dev split from train.
    """
    if utterances := corpus.splits.pop(UNSPLIT, None):
        split = find_split_in_name(directory.name)
        if split and (is_split_name(directory.name) or corpus.layout in ("kaldi", "librispeech")):
            corpus.splits[split] = utterances
            corpus.problems = [replace(problem, split=split) for problem in corpus.problems]
        elif not _split_by_audio_directory(corpus, utterances):
            _split_by_hash(corpus, utterances, ("dev", "test"))
    if should_create_dev and corpus.splits.keys() == {"train", "test"}:
        _split_by_hash(corpus, corpus.splits["train"], ("dev",))
    corpus.splits = {split: corpus.splits[split] for split in SPLITS if split in corpus.splits} or {"train": []}


def _split_by_audio_directory(corpus: Corpus, utterances: list[Utterance]) -> bool:
    """Split `utterances` if some audio is in directories such as test/, and return whether they were split.

    The other utterances are train, unless train has a directory too.
    """
    directories = {utterance.audio.rpartition("/")[0] for utterance in utterances}
    shared_depth = len(os.path.commonprefix([uri.split("/") for uri in directories]))  # noqa: RUF071 - by component
    components = {uri: uri.split("/")[shared_depth:] for uri in directories}
    split_by_directory = {
        uri: next(filter(None, map(find_split_in_name, names)), "") for uri, names in components.items()
    }
    splits: dict[str, list[Utterance]] = {}
    for utterance in utterances:
        splits.setdefault(split_by_directory[utterance.audio.rpartition("/")[0]], []).append(utterance)
    # Without a train directory, only exact split names count: val_01 may be a speaker.
    has_exact_name = any(is_split_name(name) for names in components.values() for name in names)
    if not splits.keys() & {"dev", "test"} or not ("train" in splits or has_exact_name):
        return False

    unassigned = splits.pop("", [])
    corpus.splits = splits
    corpus.problems = [replace(problem, split="") for problem in corpus.problems]
    if "train" in splits:
        message = "its audio is in no split's directory, unlike that of the other rows."
        corpus.problems += [Problem(utterance.location, message, "") for utterance in unassigned]
    elif unassigned:
        splits["train"] = unassigned
    return True


def _split_by_hash(corpus: Corpus, utterances: list[Utterance], held_out_splits: tuple[str, ...]) -> None:
    """Divide `utterances` into train and `held_out_splits`, by the largest unit that gives three groups.

    The result depends neither on the corpus' path nor on the order of its rows.
    """
    key_functions: dict[str, Callable[[Utterance], str]] = {
        "speaker": lambda utterance: utterance.speaker or _get_recording_key(utterance),
        "recording": _get_recording_key,
        "utterance": _get_utterance_key,
    }
    if not any(utterance.speaker for utterance in utterances):
        del key_functions["speaker"]
    for unit, get_key in key_functions.items():
        keys = list(map(get_key, utterances))
        group_sizes = Counter(keys)
        if len(group_sizes) < len(SPLITS):
            continue
        held_out = {key: split for key, split in _select_held_out(group_sizes).items() if split in held_out_splits}
        corpus.splits |= {split: [] for split in ("train", *held_out_splits)}
        for key, utterance in zip(keys, utterances, strict=True):
            corpus.splits[held_out.get(key, "train")].append(utterance)
        note = f"Panurge chose {' and '.join(held_out_splits)} in {get_basename(corpus.uri)}, by {unit}."
        corpus.about = f"{corpus.about} {note}".strip()
        return
    corpus.splits["train"] = utterances


def _get_recording_key(utterance: Utterance) -> str:
    return utterance.id if utterance.part else get_basename(utterance.audio)


def _get_utterance_key(utterance: Utterance) -> str:
    return f"{_get_recording_key(utterance)} {utterance.offset_seconds} {utterance.transcript or utterance.translation}"


def _select_held_out(group_sizes: Counter[str]) -> dict[str, str]:
    """Return `dev` or `test` for each group that is held out. Each of the two gets at least one group."""
    utterance_count = group_sizes.total()
    fraction = _HELD_OUT_FRACTION
    # The fraction is halved, not scaled, so that a corpus can grow and keep its splits.
    while fraction * utterance_count > _MAX_HELD_OUT_UTTERANCE_COUNT:
        fraction /= 2
    candidates = [key for key, size in group_sizes.items() if size <= _MAX_HELD_OUT_GROUP_FRACTION * utterance_count]
    if len(candidates) < 2:
        candidates = sorted(group_sizes, key=lambda key: (group_sizes[key], key))[:2]
    positions = {key: _hash_to_unit_interval(key) for key in candidates}
    held_out = {key: "test" for key, position in positions.items() if position < fraction}
    held_out |= {key: "dev" for key, position in positions.items() if position > 1 - fraction}
    held_out[min(positions, key=positions.__getitem__)] = "test"
    held_out[max(positions, key=positions.__getitem__)] = "dev"
    return held_out


def _hash_to_unit_interval(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8]) / 2**64
