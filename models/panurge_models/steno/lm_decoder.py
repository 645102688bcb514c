"""CTC beam search with a KenLM model, through pyctcdecode. It works around four faults of that library:

- It scores words as they are written, so capitals and punctuation always lose. `_SpokenFormScorer` scores a word's
  spoken form, and the hypothesis keeps its written form.
- A label that ends in its space sign breaks the next word of whichever beam comes next. No label here ends in it.
- It guesses the type of alphabet from the labels, and a single "##" misleads it. Here the type is explicit.
- It penalizes each unknown word once, so joining two saves a penalty. `_search_with_boundaries` keeps them apart.

Throughout, `texts` gives the text of each unit, with a leading space if that unit starts a word.
"""

import bisect
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import kenlm
import numpy as np
from pyctcdecode import Alphabet, BeamSearchDecoderCTC
from pyctcdecode.constants import DEFAULT_PRUNE_LOGP
from pyctcdecode.language_model import AbstractLanguageModel

from panurge_models.errors import InputError
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.steno.lattice import IMPOSSIBLE_LOGIT, Lattice
from panurge_models.steno.symbols import SPACE, decode_byte_escapes
from panurge_models.text.normalization import Normalizer

# Follows the space sign in each label that starts a word. No unit contains a control character.
_WORD_START_MARKER = "\x01"
_AVERAGE_WORD_LENGTH = 6
# On noise, a frame can have over a hundred likely units, and each would be tried on every beam.
_MAX_UNITS_PER_FRAME = 8
# From this probability on, a word boundary may be removed only to form a word that the language model knows.
_MIN_BOUNDARY_PROBABILITY = 0.9
_SPOKEN_FORM_CACHE_SIZE = 1 << 17


def _split_spoken_words(normalizer: Normalizer, word: str) -> tuple[str, ...]:
    """Return the spoken form of a written `word`: no word, one word or several."""
    return tuple(normalizer.spoken(decode_byte_escapes(word)).split())


class NGramModel:
    """The KenLM model in `directory`, with its word list and its text normalization."""

    def __init__(self, directory: Path) -> None:
        files = lm_files.get_ngram_files(directory)
        config = kenlm.Config()
        config.show_progress = False
        try:
            self.model = kenlm.Model(str(files[lm_files.BINARY_FILE]), config)
            # A sorted list replaces pyctcdecode's trie, which allocates a Python object for each letter.
            self.words = sorted(files[lm_files.UNIGRAMS_FILE].read_text(encoding="utf-8-sig").split())
            normalizer = lm_files.read_normalizer(directory)
        except (OSError, UnicodeError) as error:
            raise InputError(f"The language model in {directory} is damaged. Build or pull it again.") from error
        self.split_spoken_words = lru_cache(_SPOKEN_FORM_CACHE_SIZE)(partial(_split_spoken_words, normalizer))

    def has_word_with_prefix(self, prefix: str) -> bool:
        index = bisect.bisect_left(self.words, prefix)
        return index < len(self.words) and self.words[index].startswith(prefix)


def load_ngram_model(directory: str) -> NGramModel:
    """Return the model in `directory`. It is cached until its binary file changes."""
    binary_path = lm_files.get_ngram_files(Path(directory))[lm_files.BINARY_FILE]
    return _load_cached_model(directory, binary_path.stat().st_mtime_ns)


@lru_cache(2)
def _load_cached_model(directory: str, modified_time_ns: int) -> NGramModel:
    return NGramModel(Path(directory))


class _SpokenFormScorer(AbstractLanguageModel):
    """Computes pyctcdecode's language model scores on the spoken form of each written word."""

    def __init__(self, ngrams: NGramModel, alpha: float, beta: float, unknown_penalty: float) -> None:
        self.ngrams = ngrams
        self.alpha = alpha
        self.beta = beta
        self.unknown_penalty = unknown_penalty

    @property
    def order(self) -> int:
        return self.ngrams.model.order

    def get_start_state(self) -> Any:
        state = kenlm.State()
        self.ngrams.model.BeginSentenceWrite(state)
        return state

    def score_partial_token(self, partial_token: str) -> float:
        """Return the penalty of an unfinished word that no known word starts with."""
        unknown_words = [
            word for word in self.ngrams.split_spoken_words(partial_token) if not self.ngrams.has_word_with_prefix(word)
        ]
        return -self.unknown_penalty * sum(max(1, len(word) / _AVERAGE_WORD_LENGTH) for word in unknown_words)

    def score(self, prev_state: Any, word: str, is_last_word: bool = False) -> tuple[float, Any]:
        """Return the weighted score of `word` after `prev_state`, and KenLM's next state."""
        model = self.ngrams.model
        spoken_words = self.ngrams.split_spoken_words(word)
        state = prev_state
        log10_score = 0.0
        for spoken_word in spoken_words:
            next_state = kenlm.State()
            penalty = 0.0 if spoken_word in model else self.unknown_penalty
            log10_score += model.BaseScore(state, spoken_word, next_state) - penalty
            state = next_state
        if is_last_word:
            log10_score += model.BaseScore(state, "</s>", kenlm.State())
        return self.alpha * math.log(10) * log10_score + self.beta * len(spoken_words), state


class Candidate(NamedTuple):
    """A hypothesis of the beam search, with the sum of its acoustic and language model scores."""

    unit_text: str
    """The concatenated texts of its units, from which its path can be recovered."""
    score: float

    @property
    def text(self) -> str:
        return " ".join(filter(None, map(decode_byte_escapes, self.unit_text.split())))


class _RecombiningDecoder(BeamSearchDecoderCTC):
    recombines = True
    """Whether to keep only the best of the beams that share a language model state. An n-best list needs them all."""

    def _get_lm_beams(
        self, beams: list, hotwords: Any, text_scores: dict, partial_word_scores: dict, is_eos: bool = False
    ) -> list:
        """Add the language model's score to the `beams` that can survive pruning, and recombine equivalent ones.

        Most beams differ only in a capital, a comma, or a word that has left KenLM's state. Beams and the two caches
        are pyctcdecode's tuples: `text_scores` maps (text, is_eos) to (score with hotwords, score, state).
        """
        scorer = self._language_model
        if is_eos or not isinstance(scorer, _SpokenFormScorer):
            return super()._get_lm_beams(beams, hotwords, text_scores, partial_word_scores, is_eos)
        best_beams: dict[tuple, tuple] = {}
        min_score = -math.inf
        for beam in sorted(beams, key=itemgetter(-1), reverse=True):
            text, next_word, partial_word, last_label, word_frames, partial_frames, acoustic_score = beam
            lm_score, _, state = text_scores[text, False]
            # Finishing a word gains at most its bonus, and starting one gains nothing.
            max_gain = max(0, scorer.beta) * len(scorer.ngrams.split_spoken_words(next_word)) if next_word else 0
            if acoustic_score + lm_score + max_gain < min_score:
                continue
            if next_word:
                text = f"{text} {next_word}" if text else next_word
                if (text, False) not in text_scores:
                    word_score, state = scorer.score(state, next_word)
                    text_scores[text, False] = lm_score + word_score, lm_score + word_score, state
                lm_score, _, state = text_scores[text, False]
            if partial_word not in partial_word_scores:
                partial_word_scores[partial_word] = scorer.score_partial_token(partial_word)
            score = acoustic_score + lm_score + partial_word_scores[partial_word]
            key = state if self.recombines else text, partial_word, last_label
            if score >= min_score and (key not in best_beams or score > best_beams[key][-1]):
                best_beams[key] = text, "", partial_word, last_label, word_frames, partial_frames, acoustic_score, score
                min_score = max(min_score, score + DEFAULT_PRUNE_LOGP)
        return list(best_beams.values())


class _SearchResult(NamedTuple):
    candidate: Candidate
    path: Lattice
    lattice: Lattice
    """The searched lattice, with the word boundaries that had to be forced."""


def search_best_path(lattice: Lattice, texts: Sequence[str], settings: DecodeSettings) -> Lattice:
    """Return the best path through `lattice`. If `settings` names a language model, its weights must be set."""
    return _search_with_boundaries(lattice, texts, settings).path


def search_n_best(lattice: Lattice, texts: Sequence[str], settings: DecodeSettings) -> list[Candidate]:
    """Return up to `settings.n_best` candidates with distinct texts. The first is that of the best path."""
    result = _search_with_boundaries(lattice, texts, settings)
    candidate_by_text: dict[str, Candidate] = {}
    for candidate in _run_beam_search(result.lattice, texts, settings, recombines=False):
        candidate_by_text.setdefault(candidate.text, candidate)
    # The two searches prune differently, so scores are more comparable if they all come from the second.
    best = candidate_by_text.pop(result.candidate.text, result.candidate)
    return [best, *candidate_by_text.values()][: settings.n_best]


def align_candidate(lattice: Lattice, candidate: Candidate, texts: Sequence[str]) -> Lattice:
    """Return the most likely path of `candidate` through the `lattice` that it was found in."""
    return _prune_lattice(lattice).align_text(candidate.unit_text, texts)


def _search_with_boundaries(lattice: Lattice, texts: Sequence[str], settings: DecodeSettings) -> _SearchResult:
    """Search, and search again with a forced boundary wherever an unknown word spans a confident one."""
    starts_word = _mark_word_starts(lattice, texts)
    boundary_probabilities = np.bincount(lattice.frames, np.exp(lattice.log_probabilities) * starts_word)
    boundary_frames = np.flatnonzero(boundary_probabilities >= _MIN_BOUNDARY_PROBABILITY)
    is_forced = np.zeros(len(boundary_probabilities), bool)
    while True:
        constrained = lattice.select(starts_word | ~is_forced[lattice.frames])
        candidate = _run_beam_search(constrained, texts, settings, recombines=True)[0]
        path = align_candidate(constrained, candidate, texts)
        unforced_frames = boundary_frames[~is_forced[boundary_frames]]
        removed_frames = np.setdiff1d(unforced_frames, path.frames[_mark_word_starts(path, texts)])
        joined_frames = _select_within_unknown_words(removed_frames, path, texts, settings.lm) if settings.lm else []
        if not joined_frames:
            return _SearchResult(candidate, path, constrained)
        is_forced[joined_frames] = True


def _mark_word_starts(lattice: Lattice, texts: Sequence[str]) -> np.ndarray:
    """Return, for each entry of `lattice`, whether its unit starts a word."""
    return np.array([texts[unit].startswith(" ") for unit in lattice.units.tolist()], bool)


def _select_within_unknown_words(
    frames: np.ndarray, path: Lattice, texts: Sequence[str], lm_directory: str
) -> list[int]:
    """Return the `frames` that lie inside a word of `path` that the language model lacks."""
    ngrams = load_ngram_model(lm_directory)
    return [
        frame
        for word in path.words(texts, frames_per_second=1)
        if not all(spoken_word in ngrams.model for spoken_word in ngrams.split_spoken_words(word["word"]))
        for frame in frames.tolist()
        if word["start"] < frame < word["end"]
    ]


def _prune_lattice(lattice: Lattice) -> Lattice:
    return lattice.select_top_units(_MAX_UNITS_PER_FRAME).merge_blank_frames()


def _build_dense_logits(lattice: Lattice, texts: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return the matrix that pyctcdecode takes, and the label of each of its columns.

    Only the units of `lattice` get a column, so there are dozens and not 30,002.
    """
    column_by_text: dict[str, int] = {}
    columns = [column_by_text.setdefault(texts[unit], len(column_by_text)) for unit in lattice.units.tolist()]
    _, rows = np.unique(lattice.frames, return_inverse=True)
    logits = np.full((rows[-1] + 1, len(column_by_text)), IMPOSSIBLE_LOGIT)
    np.maximum.at(logits, (rows, columns), lattice.log_probabilities)
    labels = [SPACE + _WORD_START_MARKER + text[1:] if text.startswith(" ") else text for text in column_by_text]
    return logits, labels


def _run_beam_search(
    lattice: Lattice, texts: Sequence[str], settings: DecodeSettings, recombines: bool
) -> list[Candidate]:
    """Return the final beams, best first."""
    logits, labels = _build_dense_logits(_prune_lattice(lattice), texts)
    scorer = None
    if settings.lm:
        weights = {key: getattr(settings, key) for key in lm_files.NGRAM_WEIGHT_KEYS}
        scorer = _SpokenFormScorer(load_ngram_model(settings.lm), **weights)
    decoder = _RecombiningDecoder(Alphabet(labels, is_bpe=True), scorer)
    decoder.recombines = recombines
    try:
        beams = decoder.decode_beams(logits, settings.beam_size, prune_history=False)
    finally:
        decoder.cleanup()  # pyctcdecode keeps every language model in a class-level table
    return [Candidate(text.replace(" ", "").replace(_WORD_START_MARKER, " "), score) for text, *_, score in beams]
