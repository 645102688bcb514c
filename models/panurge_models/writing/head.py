"""The base class of autoregressive heads."""

import math
import re
import statistics
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from panurge_models.model import Frames, Head
from panurge_models.settings import DecodeSettings
from panurge_models.words import Word, attach_punctuation
from panurge_models.writing.beam_search import Hypothesis, Stepper, beam_search

# These bound the length of a hypothesis. They are enough for a vocabulary of single characters.
_MAX_TOKENS_PER_SECOND = 25
_EXTRA_TOKENS = 10
_UNLIMITED = 1 << 30


class _Segment(NamedTuple):
    """A range of frames of the utterance at `row` of a batch."""

    row: int
    start: int
    stop: int


def _split_into_segments(frame_counts: list[int], max_frames: int) -> list[_Segment]:
    """Split each utterance into the fewest equal segments of at most `max_frames`."""
    segments = []
    for row, frame_count in enumerate(frame_counts):
        segment_count = math.ceil(frame_count / max_frames)
        for index in range(segment_count):
            start = frame_count * index // segment_count
            stop = frame_count * (index + 1) // segment_count
            segments.append(_Segment(row, start, stop))
    return segments


class WritingHead(Head):
    """A head that generates one token at a time. It is decoded by beam search, and can be part of an ensemble.

    A subclass implements `forward`, `stepping` and `texts`, and sets the attributes below.

    Attributes:
        end: The token that ends a hypothesis.
        frames_per_second: The frame rate of the encoder's states.
        most_tokens: The maximum length of a hypothesis, if a pretrained model limits it.
        most_frames: The maximum number of frames to decode at once. Only a head with padded states may set it.
    """

    end: int
    frames_per_second: float
    most_tokens = _UNLIMITED
    most_frames = _UNLIMITED

    @abstractmethod
    def stepping(self, states: Tensor, frames: Frames, settings: DecodeSettings) -> AbstractContextManager[Stepper]:
        """Return a context manager that provides the `Stepper` for a beam search over `states`."""

    @abstractmethod
    def texts(self, tokens: list[int]) -> list[str]:
        """Return the text that each of `tokens` adds to the hypothesis."""

    def compute_token_limits(self, frames: Frames) -> list[int]:
        """Return the maximum length of each utterance's hypothesis, in tokens."""
        durations = [frame_count / self.frames_per_second for frame_count in frames.tolist()]
        return [min(self.most_tokens, int(seconds * _MAX_TOKENS_PER_SECOND) + _EXTRA_TOKENS) for seconds in durations]

    def search(
        self, states: Tensor, frames: Frames, max_tokens: Sequence[int], settings: DecodeSettings
    ) -> list[Hypothesis]:
        """Return each utterance's best hypothesis within its limit in `max_tokens`."""
        with self.stepping(states, frames, settings) as stepper:
            return beam_search(stepper, self.end, max_tokens, settings.beam_size, settings.length_penalty)

    def words(self, states: Tensor, frames: Frames, settings: DecodeSettings) -> list[list[Word]]:
        """Decode each utterance. One that is longer than `most_frames` is decoded in equal segments."""
        words: list[list[Word]] = [[] for _ in range(len(frames))]
        segments = _split_into_segments(frames.tolist(), self.most_frames)
        if len(segments) > len(frames):
            states = pad_sequence([states[row, start:stop] for row, start, stop in segments], batch_first=True)
            frames = torch.tensor([segment.stop - segment.start for segment in segments])
        hypotheses = self.search(states, frames, self.compute_token_limits(frames), settings)
        for segment, hypothesis in zip(segments, hypotheses, strict=True):
            words[segment.row] += self._interpolate_word_times(hypothesis, segment)
        return words

    def _interpolate_word_times(self, hypothesis: Hypothesis, segment: _Segment) -> list[Word]:
        """Return the words of `hypothesis`. Tokens have no timestamps, so characters divide `segment` evenly."""
        texts = self.texts(hypothesis.tokens)
        character_scores = [
            score for text, score in zip(texts, hypothesis.log_probabilities, strict=True) for _ in text
        ]
        start_seconds = segment.start / self.frames_per_second
        stop_seconds = segment.stop / self.frames_per_second
        seconds_per_character = (stop_seconds - start_seconds) / max(1, len(character_scores))
        words = [
            Word(
                word=match[0],
                start=start_seconds + match.start() * seconds_per_character,
                end=start_seconds + match.end() * seconds_per_character,
                conf=math.exp(statistics.fmean(character_scores[match.start() : match.end()])),
            )
            for match in re.finditer(r"\S+", "".join(texts))
        ]
        return attach_punctuation(words)
