"""Finds texts that contain one another, whatever their case, punctuation and script, from hashes alone."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from panurge_models.text.unspaced_scripts import UNSPACED_CHARACTER, count_words
from panurge_models.words import ABBREVIATION_PATTERN

# Shorter texts, such as "thank you very much", recur in every split by chance.
MIN_SENTENCE_WORDS = 5
# A run of this many words of a scored text is an overlap even if it is not the whole text.
MIN_EXCERPT_WORDS = 8
# Stored hashes depend on these two, and on the tokenisation.
NGRAM_TOKENS = 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BATCH_ROWS = 100_000
# No capital is required after the mark, since references may be lowercase or in a script without case.
_SENTENCE_BOUNDARY = regex.compile(
    rf"""(?<=[\p{{Sentence_Terminal}}…])(?<!{ABBREVIATION_PATTERN})(?: ?[»"”)])* |(?<=[\u3002\uff01\uff1f])"""
)


class TextHashes(NamedTuple):
    ngrams: np.ndarray
    """A uint64 for each run of `NGRAM_TOKENS` tokens within a text, in order."""
    ngram_counts: np.ndarray
    """The number of n-grams of each text."""
    word_counts: np.ndarray
    """The number of words of each text. A character of an unspaced script is a fraction of a word."""


def split_tokens(normalised_text: str) -> tuple[str, ...]:
    """Split at spaces, and around each character of a script that has none. `hash_texts` does so for a column."""
    return tuple(UNSPACED_CHARACTER.sub(r" \g<0> ", normalised_text).split())


def hash_texts(texts: Sequence[str] | pa.ChunkedArray) -> TextHashes:
    """Hash the n-grams of each of `texts`, ignoring case and punctuation."""
    column = texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([texts], pa.large_string())
    starts = range(0, max(1, len(column)), _BATCH_ROWS)
    batches = [_hash_batch(column.slice(start, _BATCH_ROWS).combine_chunks()) for start in starts]
    return TextHashes(*map(np.concatenate, zip(*batches, strict=True)))


def _hash_batch(texts: pa.Array) -> TextHashes:
    cleaned = pc.replace_substring_regex(pc.utf8_lower(texts), r"[^\pL\pM\pN ]+", " ")
    token_lists = pc.ascii_split_whitespace(pc.replace_substring_regex(cleaned, UNSPACED_CHARACTER.pattern, r" \0 "))
    is_token = pc.not_equal(token_lists.flatten(), "")
    tokens = token_lists.flatten().filter(is_token).dictionary_encode()
    rows = pc.list_parent_indices(token_lists).filter(is_token).to_numpy()
    token_indices = tokens.indices.to_numpy()

    vocabulary = tokens.dictionary.tolist()
    weights = np.array(list(map(count_words, vocabulary)))
    word_counts = np.bincount(rows, weights[token_indices], len(texts))

    digests = b"".join(hashlib.blake2b(token.encode(), digest_size=8).digest() for token in vocabulary)
    token_hashes = np.frombuffer(digests, "<u8")[token_indices]
    starts = np.flatnonzero(rows[: 1 - NGRAM_TOKENS] == rows[NGRAM_TOKENS - 1 :])
    ngrams = np.zeros(len(starts), np.uint64)
    for offset in range(NGRAM_TOKENS):
        ngrams = (ngrams ^ token_hashes[starts + offset]) * _MULTIPLIER
        ngrams ^= ngrams >> np.uint64(32)
    ngram_counts = np.bincount(rows[starts], minlength=len(texts))
    return TextHashes(ngrams, ngram_counts.astype(np.int32), word_counts.astype(np.float32))


def find_contained_texts(needles: TextHashes, haystacks: TextHashes, min_words: int) -> np.ndarray:
    """Return rows of (needle index, haystack index), for the needles of `min_words` or more that a haystack contains.

    Each such needle and each such haystack is in at least one row. Not every pair is listed.
    """
    needle_rows = np.flatnonzero(needles.word_counts >= min_words)
    lengths = needles.ngram_counts[needle_rows]
    needle_starts = needles.ngram_counts.cumsum()[needle_rows] - lengths
    # Only a position that has some needle's first n-gram can start a match.
    positions = _match_keys(haystacks.ngrams, needles.ngrams[needle_starts])[0]
    haystack_ends = haystacks.ngram_counts.cumsum()
    haystack_rows = np.searchsorted(haystack_ends, positions, side="right")
    remaining_counts = haystack_ends[haystack_rows] - positions
    # Consecutive n-grams overlap, so the sum of their hashes (modulo 2**64) identifies a run of tokens.
    needle_sums = np.cumulative_sum(needles.ngrams, include_initial=True)
    haystack_sums = np.cumulative_sum(haystacks.ngrams, include_initial=True)
    pairs = [np.empty((0, 2), np.int64)]
    for length in np.unique(lengths):
        (needle_indices,) = np.nonzero(lengths == length)
        (position_indices,) = np.nonzero(remaining_counts >= length)
        needle_keys = needle_sums[needle_starts[needle_indices] + length] - needle_sums[needle_starts[needle_indices]]
        haystack_keys = haystack_sums[positions[position_indices] + length] - haystack_sums[positions[position_indices]]
        for left, right in (_match_keys(needle_keys, haystack_keys), _match_keys(haystack_keys, needle_keys)[::-1]):
            pairs.append(np.stack([needle_rows[needle_indices[left]], haystack_rows[position_indices[right]]], axis=1))
    return np.concatenate(pairs)


def collapse_ngrams(hashes: TextHashes) -> TextHashes:
    """Keep each text's first n-gram and the sum of all, which still match the whole text but no part of it.

    From all n-grams, a text can be recovered one word at a time.
    """
    counts = hashes.ngram_counts[hashes.ngram_counts > 0]
    starts = counts.cumsum() - counts
    ngrams = np.zeros_like(hashes.ngrams)
    if len(starts):
        ngrams[starts + counts - 1] = np.add.reduceat(hashes.ngrams, starts) - hashes.ngrams[starts]
        ngrams[starts] = hashes.ngrams[starts]
    return hashes._replace(ngrams=ngrams)


def _match_keys(keys: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `keys` that are in `table`, and the first index in `table` of each."""
    matches = pc.index_in(pa.array(keys), value_set=pa.array(table))
    return np.flatnonzero(matches.is_valid().to_numpy(zero_copy_only=False)), matches.drop_null().to_numpy()


def hash_sentences(texts: Iterable[str]) -> np.ndarray:
    """Return the sorted, distinct hashes of the sentences of those `texts` that have several."""
    hashes = hash_texts([sentence for text in texts for sentence in _list_inner_sentences(text)])
    return np.unique(_sum_ngrams(hashes)[hashes.word_counts >= MIN_SENTENCE_WORDS])


def _list_inner_sentences(text: str) -> list[str]:
    """Return the sentences of `text` if it has several, and otherwise an empty list."""
    sentences = list(filter(None, _SENTENCE_BOUNDARY.split(text)))
    return sentences if len(sentences) > 1 else []


def _sum_ngrams(hashes: TextHashes) -> np.ndarray:
    """Return one hash for each text: the sum of its n-grams, modulo 2**64."""
    sums = np.cumulative_sum(hashes.ngrams, include_initial=True)
    ends = hashes.ngram_counts.cumsum()
    return sums[ends] - sums[ends - hashes.ngram_counts]


class ScoredTexts:
    """The texts of one field of a dev or test set, indexed for overlap queries."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._hashes = hash_texts(texts)
        self.word_counts = self._hashes.word_counts
        needles = [*enumerate(texts), *self._join_short_texts(texts)]
        # A sentence leaks whether it is scored alone or in a row with others.
        needles += [(row, sentence) for row, text in enumerate(texts) for sentence in _list_inner_sentences(text)]
        self._needle_rows = np.array([row for row, _ in needles], np.int64)
        self._needle_hashes = hash_texts([text for _, text in needles])

    def _join_short_texts(self, texts: Sequence[str]) -> list[tuple[int, str]]:
        """Join each text that is too short to count with those after it, as a training row may. Key it by its row."""
        is_short = (self.word_counts > 0) & (self.word_counts < MIN_SENTENCE_WORDS)
        joined_texts = []
        for first_row in np.flatnonzero(is_short).tolist():
            run_word_counts = self.word_counts[first_row : first_row + MIN_SENTENCE_WORDS].cumsum()
            last_offset = int(np.searchsorted(run_word_counts, MIN_SENTENCE_WORDS))
            if last_offset < len(run_word_counts):
                joined_texts.append((first_row, " ".join(texts[first_row : first_row + last_offset + 1])))
        return joined_texts

    def find_overlaps(self, training: TextHashes) -> np.ndarray:
        """Return rows of (scored row, training row), where either text contains the other."""
        in_training = find_contained_texts(self._needle_hashes, training, MIN_SENTENCE_WORDS)
        in_training[:, 0] = self._needle_rows[in_training[:, 0]]
        in_scored = find_contained_texts(training, self._hashes, MIN_EXCERPT_WORDS)
        return np.concatenate([in_training, in_scored[:, ::-1]])

    def find_sentence_rows(self, sentence_hashes: np.ndarray) -> np.ndarray:
        """Return the scored rows that are, or have, a sentence in `sentence_hashes`, from `hash_sentences`."""
        is_known = np.isin(_sum_ngrams(self._needle_hashes), sentence_hashes)
        return self._needle_rows[is_known & (self._needle_hashes.word_counts >= MIN_SENTENCE_WORDS)]
