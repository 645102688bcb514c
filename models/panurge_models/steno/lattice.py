"""A sparse form of an utterance's CTC output, and the timed words along a path through it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from panurge_models.steno.symbols import BLANK, decode_byte_escapes
from panurge_models.words import Word, attach_punctuation

# pyctcdecode's default: it ignores a unit below this, unless that unit is the best of its frame.
MIN_LOG_PROBABILITY = -5.0
IMPOSSIBLE_LOGIT = -1e4
_UNITS_PER_GROUP = 128
_CPU_CACHE_ELEMENTS = 1 << 19


def _compute_log_normalizers(logits: Tensor) -> Tensor:
    """Return the log-sum-exp of each row of `logits`, as (frames, 1)."""
    frame_count, unit_count = logits.shape
    # On a CPU, slices of a few frames stay in the cache.
    slice_frames = max(1, _CPU_CACHE_ELEMENTS // unit_count) if logits.is_cpu else frame_count
    return torch.cat([rows[:, :1] - rows.log_softmax(1)[:, :1] for rows in logits.split(slice_frames)])


def select_likely_units(logits: Tensor, min_log_probability: float) -> tuple[Tensor, Tensor, Tensor]:
    """Select each frame's best unit in `logits`, (frames, units), and any other that reaches `min_log_probability`.

    Returns:
        The frame, the unit and the log-probability of each selected entry, sorted by frame.
    """
    logits = logits.float()
    frame_count, unit_count = logits.shape
    normalizers = _compute_log_normalizers(logits)
    is_finite = normalizers.isfinite()
    if not is_finite.all():  # the frames of a diverged model become blanks
        blank_logits = torch.where(torch.arange(unit_count, device=logits.device) == BLANK, 0.0, IMPOSSIBLE_LOGIT)
        logits = torch.where(is_finite, logits, blank_logits)
        normalizers = torch.where(is_finite, normalizers, 0)

    # `amax` is ten times as fast as a comparison, so compare only within the groups whose maximum is high enough.
    full_group_count = (unit_count - 1) // _UNITS_PER_GROUP
    last_group_start = full_group_count * _UNITS_PER_GROUP
    full_group_maxima = logits[:, :last_group_start].view(frame_count, full_group_count, _UNITS_PER_GROUP).amax(2)
    group_maxima = torch.cat([full_group_maxima, logits[:, last_group_start:].amax(1, keepdim=True)], dim=1)
    thresholds = group_maxima.amax(1, keepdim=True)
    if min_log_probability < 0:
        thresholds = thresholds.minimum(normalizers + min_log_probability)
    frames, groups = (group_maxima >= thresholds).nonzero(as_tuple=True)

    units = groups[:, None] * _UNITS_PER_GROUP + torch.arange(_UNITS_PER_GROUP, device=logits.device)
    group_logits = logits[frames[:, None], units.clamp(max=unit_count - 1)]
    rows, columns = ((group_logits >= thresholds[frames]) & (units < unit_count)).nonzero(as_tuple=True)
    log_probabilities = (group_logits[rows, columns] - normalizers[frames[rows], 0]).clamp(max=0)
    return frames[rows], units[rows, columns], log_probabilities


class _Emission(NamedTuple):
    """Consecutive frames of one unit, which CTC collapses into one occurrence."""

    text: str
    start_frame: int
    stop_frame: int
    log_probability: float
    """The highest among its frames."""


@dataclass(frozen=True)
class Lattice:
    """The likely units of each output frame, as parallel arrays sorted by frame.

    It takes a few kB where the logits take 90 MB. A path is a lattice with one entry per frame.
    In its methods, `texts` gives the text of each unit, with a leading space if that unit starts a word.
    """

    frames: np.ndarray
    units: np.ndarray
    log_probabilities: np.ndarray

    def select(self, entries: np.ndarray | list[int]) -> Lattice:
        """Return the lattice of `entries`, which are indices or a Boolean mask."""
        return Lattice(self.frames[entries], self.units[entries], self.log_probabilities[entries])

    def select_top_units(self, max_units_per_frame: int) -> Lattice:
        """Return the lattice of each frame's most likely units."""
        order = np.lexsort((-self.log_probabilities, self.frames))
        ranks_in_frame = np.arange(len(order)) - np.searchsorted(self.frames, self.frames)
        return self.select(order[ranks_in_frame < max_units_per_frame])

    def find_best_path(self) -> Lattice:
        return self.select_top_units(1)

    def merge_blank_frames(self) -> Lattice:
        """Keep only the first of consecutive frames that can only be blank. The others cost all paths the same."""
        is_only_entry = (np.bincount(self.frames) == 1)[self.frames]
        is_certain_blank = is_only_entry & (self.units == BLANK)
        follows_certain_blank = np.concatenate([[False], is_certain_blank[:-1]])
        return self.select(~(is_certain_blank & follows_certain_blank))

    def align_text(self, text: str, texts: Sequence[str]) -> Lattice:
        """Return the most likely path that collapses to `text`, by Viterbi alignment.

        `text` is a concatenation of unit texts: each word follows a space, except perhaps the first.
        """
        # Maps (characters emitted, text of the last frame) to the best score, and its entries as a linked list.
        states: dict[tuple[int, str], tuple[float, tuple]] = {(0, ""): (0.0, ())}
        entries = zip(
            self.frames.tolist(), itertools.count(), self._list_unit_texts(texts), self.log_probabilities.tolist()
        )
        for _, frame_entries in itertools.groupby(entries, itemgetter(0)):
            previous_states = states
            states = {}
            for _, position, unit_text, log_probability in frame_entries:
                for (length, last_text), (score, history) in previous_states.items():
                    if unit_text == last_text:
                        state = length, unit_text
                    elif text.startswith(unit_text, length):
                        state = length + len(unit_text), unit_text
                    else:
                        continue
                    if state not in states or score + log_probability > states[state][0]:
                        states[state] = score + log_probability, (position, history)

        complete_paths = [path for (length, _), path in states.items() if length == len(text)]
        _, history = max(complete_paths, key=itemgetter(0))
        positions = []
        while history:
            position, history = history
            positions.append(position)
        return self.select(positions[::-1])

    def words(self, texts: Sequence[str], frames_per_second: float, lag_seconds: float = 0) -> list[Word]:
        """Return the words of this path, with their confidences and with `lag_seconds` subtracted from their times."""
        words = []
        for emissions in self._group_emissions_by_word(texts):
            decoded = decode_byte_escapes("".join(emission.text for emission in emissions))
            text = "".join(decoded.split())
            if not text:
                continue
            # Time a word by its letters: a full stop may be emitted well into the pause that follows.
            spoken = [emission for emission in emissions if any(map(str.isalnum, emission.text))] or emissions
            start = max(0, spoken[0].start_frame / frames_per_second - lag_seconds)
            end = max(0, spoken[-1].stop_frame / frames_per_second - lag_seconds)
            confidence = math.exp(sum(emission.log_probability for emission in emissions) / len(emissions))
            words.append(Word(word=text, start=start, end=end, conf=confidence))
        return attach_punctuation(words)

    def _list_unit_texts(self, texts: Sequence[str]) -> list[str]:
        return [texts[unit] for unit in self.units.tolist()]

    def _group_emissions_by_word(self, texts: Sequence[str]) -> list[list[_Emission]]:
        """Collapse this path's repeats and drop its blanks. A group may be empty."""
        frames = self.frames.tolist()
        log_probabilities = self.log_probabilities.tolist()
        groups: list[list[_Emission]] = [[]]
        stop = 0
        for text, repeats in itertools.groupby(self._list_unit_texts(texts)):
            start = stop
            stop += len(list(repeats))
            if text.startswith(" "):
                groups.append([])
            if text.strip():
                log_probability = max(log_probabilities[start:stop])
                groups[-1].append(_Emission(text.strip(), frames[start], frames[stop - 1] + 1, log_probability))
        return groups
