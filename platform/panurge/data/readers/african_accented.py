"""African Accented French (OpenSLR 57): six lists under transcripts/, whose keys name files somewhere under speech/."""

import re
from collections.abc import Mapping
from functools import partial

from panurge.data.parsing.text import clean_text, read_numbered_lines, split_key
from panurge.data.types import Corpus, Utterance
from panurge.storage.filesystem import Directory, get_basename

# devtest counts as test, as in ESPnet's recipe.
_SPLIT_BY_LIST_PATH = {
    "train/yaounde/fn_text.txt": "train",
    "train/ca16_conv/transcripts.txt": "train",
    "train/ca16_read/conditioned.txt": "train",
    "dev/niger_west_african_fr/transcripts.txt": "dev",
    "devtest/ca16_read/conditioned.txt": "test",
    "test/ca16/prompts.txt": "test",
}
# In Yaoundé's recordings of answers, the listed text is the question, so they are skipped.
_ANSWERS_DIRECTORY = "/answers/"


def _find_list_paths(directory: Directory) -> list[str]:
    return [
        path
        for path in _SPLIT_BY_LIST_PATH
        if get_basename(path) in (directory / f"transcripts/{path.rpartition('/')[0]}").file_names
    ]


def can_read(directory: Directory, columns: Mapping[str, str]) -> bool:
    return {"speech", "transcripts"} <= set(directory.subdirectory_names) and bool(_find_list_paths(directory))


def _get_utterance_id(key: str) -> str:
    """Remove the directory and the extension that a list's key may have. The id itself may contain dots."""
    return re.sub(r"\.(wav|tdf)$", "", get_basename(key))


def read_splits(directory: Directory, corpus: Corpus) -> None:
    corpus.declare_languages("fr")
    speech_directory = directory / "speech"
    audio_paths = [path for path in speech_directory.walk() if path.endswith(".wav") and _ANSWERS_DIRECTORY not in path]
    for list_path in _find_list_paths(directory):
        subset = list_path.partition("/")[0]
        audio_by_id = {
            _get_utterance_id(path): speech_directory.get_file_uri(path)
            for path in audio_paths
            if path.startswith(f"{subset}/")
        }
        uri = directory.get_file_uri(f"transcripts/{list_path}")
        lines = [row for row in read_numbered_lines(uri) if _ANSWERS_DIRECTORY not in split_key(row[1])[0]]
        parse_utterance = partial(_parse_utterance, speech_directory / subset, audio_by_id)
        corpus.add_rows(_SPLIT_BY_LIST_PATH[list_path], uri, lines, parse_utterance)


def _parse_utterance(audio_directory: Directory, audio_by_id: Mapping[str, str], line: str, location: str) -> Utterance:
    key, text = split_key(line)
    utterance_id = _get_utterance_id(key)
    if utterance_id not in audio_by_id:
        raise ValueError(f"{utterance_id[:80]}.wav is missing from {audio_directory}.")
    audio = audio_by_id[utterance_id]
    speaker = audio.split("/")[-2]
    return Utterance(utterance_id, audio, transcript=clean_text(text), speaker=speaker, location=location)
