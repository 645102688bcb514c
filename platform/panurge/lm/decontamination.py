"""Finds the sentences of a training text that overlap dev or test transcripts."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from panurge.data.text_overlap import MIN_EXCERPT_WORDS, MIN_SENTENCE_WORDS, NGRAM_TOKENS, split_tokens
from panurge.lm.text_sources import split_sentences
from panurge_models.text.normalization import get_normalizer
from panurge_models.text.unspaced_scripts import count_words

_Tokens = tuple[str, ...]


class HeldOutIndex:
    """An index of the held-out `texts`, normalised by the rules of `language`."""

    def __init__(self, texts: Iterable[str], language: str | None = None) -> None:
        normalizer = get_normalizer(language)
        self._short_sentences: set[_Tokens] = set()
        self._excerpts_by_first_ngram: dict[_Tokens, set[_Tokens]] = {}
        for text in texts:
            for sentence in {text, *split_sentences(text)}:
                self._add_sentence(split_tokens(normalizer.spoken(sentence)))

    def find_overlaps(self, paragraph: Sequence[str]) -> list[bool]:
        """For each normalised sentence, return whether it is a short held-out one or has part of a held-out excerpt.

        An excerpt is 8 consecutive words, or a whole sentence of 5 to 7. It may span a sentence boundary of
        `paragraph`, because a corpus without punctuation splits its utterances anywhere.
        """
        sentence_tokens = [split_tokens(sentence) for sentence in paragraph]
        is_overlap = [tokens in self._short_sentences for tokens in sentence_tokens]
        paragraph_tokens = tuple(itertools.chain.from_iterable(sentence_tokens))
        if self._excerpts_by_first_ngram.keys().isdisjoint(_iterate_ngrams(paragraph_tokens)):
            return is_overlap

        sentence_index_of_token = [index for index, tokens in enumerate(sentence_tokens) for _ in tokens]
        for start, ngram in enumerate(_iterate_ngrams(paragraph_tokens)):
            for excerpt in self._excerpts_by_first_ngram.get(ngram, ()):
                end = start + len(excerpt)
                if paragraph_tokens[start:end] == excerpt:
                    for sentence_index in sentence_index_of_token[start:end]:
                        is_overlap[sentence_index] = True
        return is_overlap

    def _add_sentence(self, tokens: _Tokens) -> None:
        word_offsets = [0, *itertools.accumulate(map(count_words, tokens))]
        word_count = word_offsets[-1]
        if word_count < MIN_SENTENCE_WORDS:
            self._short_sentences.add(tokens)
            return
        excerpt_word_count = min(MIN_EXCERPT_WORDS, word_count)
        for start, word_offset in enumerate(word_offsets):
            end = bisect.bisect_left(word_offsets, word_offset + excerpt_word_count)
            if end <= len(tokens):
                first_ngram = tokens[start : start + NGRAM_TOKENS]
                self._excerpts_by_first_ngram.setdefault(first_ngram, set()).add(tokens[start:end])


def _iterate_ngrams(tokens: _Tokens) -> Iterable[_Tokens]:
    return zip(*(tokens[start:] for start in range(NGRAM_TOKENS)), strict=False)
