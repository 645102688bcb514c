"""Batched beam search. The result for an utterance does not depend on the rest of its batch.

The state of the search stays on the device, and a step changes no shape. So on a GPU the host polls only every few
steps, and replays the steps between as a CUDA graph if the decoder allows it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.ops.kernels import capture_cuda_graph
from panurge_models.ops.packed_batch import to_device

_GPU_POLL_STEPS = 8


class Stepper(Protocol):
    """A decoder with its cache. Rows are hypotheses, grouped by utterance. The first step has one per utterance.

    Two members are optional. `reserve(token_count) -> bool` is called before any step that reaches `token_count`
    tokens, and returns whether it reallocated. `supports_cuda_graph = True` declares that a step only updates tensors
    in place.
    """

    def log_probabilities(self, last_tokens: Tensor | None) -> Tensor:
        """Return the next token's scores, (rows, vocabulary), after `last_tokens`, (rows,), which is None at first."""

    def keep(self, rows: Tensor, utterances: Tensor | None) -> None:
        """Reorder the cache to `rows`. If `utterances` is given, drop all other utterances from the batch."""


def _reserve_tokens(stepper: Stepper, token_count: int) -> bool:
    """Call the optional `reserve` of `stepper`, and return whether it reallocated."""
    return hasattr(stepper, "reserve") and stepper.reserve(token_count)


class CombinedScorer:
    """A `Stepper` that advances several `steppers` on the same hypotheses.

    `merge` reduces their stacked scores, (steppers, rows, vocabulary), to (rows, vocabulary).
    """

    def __init__(self, steppers: Sequence[Stepper], merge: Callable[[Tensor], Tensor]) -> None:
        self.steppers = steppers
        self.merge = merge
        self.supports_cuda_graph = all(getattr(stepper, "supports_cuda_graph", False) for stepper in steppers)

    def reserve(self, token_count: int) -> bool:
        # A list, so that every stepper is called.
        reallocations = [_reserve_tokens(stepper, token_count) for stepper in self.steppers]
        return any(reallocations)

    def log_probabilities(self, last_tokens: Tensor | None) -> Tensor:
        return self.merge(torch.stack([stepper.log_probabilities(last_tokens) for stepper in self.steppers]))

    def keep(self, rows: Tensor, utterances: Tensor | None) -> None:
        for stepper in self.steppers:
            stepper.keep(rows, utterances)


class Hypothesis(NamedTuple):
    """Generated tokens, without the end token, and the log-probability of each."""

    tokens: list[int]
    log_probabilities: list[float]


class _SearchState:
    """The open hypotheses of the active utterances, and the back-pointers of all. `advance` works in place."""

    def __init__(
        self, max_tokens: Sequence[int], beam_size: int, end_token: int, length_penalty: float, first_scores: Tensor
    ) -> None:
        utterance_count, self.vocabulary_size = first_scores.shape
        device = first_scores.device
        self.beam_size = beam_size
        self.end_token = end_token
        self.length_penalty = length_penalty
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        # One row for each active utterance.
        self.utterances = torch.arange(utterance_count, device=device)
        self.max_tokens = to_device(np.asarray(max_tokens), device)
        self.scores = first_scores.new_zeros(utterance_count, beam_size)
        self.parent_rows = torch.zeros(utterance_count, beam_size, dtype=torch.long, device=device)
        self.last_tokens = torch.zeros_like(self.parent_rows)
        self.best_scores = first_scores.new_full([utterance_count], -math.inf)
        self.ended_counts = torch.zeros_like(self.utterances)
        self.is_done = torch.zeros(utterance_count, dtype=torch.bool, device=device)
        # Indexed by step and utterance. A choice is `parent beam * vocabulary_size + token`.
        self.choice_history = torch.zeros(max(max_tokens), utterance_count, beam_size, dtype=torch.long, device=device)
        self.score_history = first_scores.new_zeros(self.choice_history.shape)
        # The beam that ended at that step and became its utterance's best hypothesis, or -1.
        self.best_parent_history = torch.full(self.choice_history.shape[:2], -1, device=device)
        self.advance(first_scores)

    def advance(self, log_probabilities: Tensor) -> None:
        """Extend each hypothesis by one token. `log_probabilities` is (rows, vocabulary)."""
        utterance_count = len(self.utterances)
        beam_count = len(log_probabilities) // utterance_count
        totals = self.scores[:, :beam_count, None] + log_probabilities.view(utterance_count, beam_count, -1)
        end_scores = totals[:, :, self.end_token].clone()
        totals[:, :, self.end_token].fill_(-math.inf)
        scores, choices = totals.flatten(1).topk(min(self.beam_size, beam_count * self.vocabulary_size))
        if missing_count := self.beam_size - scores.shape[1]:
            scores = F.pad(scores, (0, missing_count), value=-math.inf)
            choices = F.pad(choices, (0, missing_count))

        # A hypothesis ends where its end token would enter the beam, or at its utterance's limit.
        length = self.step + 1
        is_at_limit = length >= self.max_tokens
        threshold = torch.cat([scores, end_scores], dim=1).topk(self.beam_size).values[:, -1:]
        may_end = (end_scores > -math.inf) & (is_at_limit[:, None] | (end_scores >= threshold))
        is_ended = may_end & ~self.is_done[:, None]
        length_divisor = length.float() ** self.length_penalty
        ended_scores, ended_parents = (torch.where(is_ended, end_scores, -math.inf) / length_divisor).max(1)
        history_index = self.step, self.utterances
        self.best_parent_history[history_index] = torch.where(ended_scores > self.best_scores, ended_parents, -1)
        self.choice_history[history_index] = choices
        self.score_history[history_index] = scores
        self.best_scores.clamp_(min=ended_scores)
        self.ended_counts += is_ended.sum(1)
        # The search is over once `beam_size` hypotheses have ended, and no open one scores above the best of them.
        is_settled = (self.ended_counts >= self.beam_size) & (scores[:, 0] / length_divisor <= self.best_scores)
        self.is_done |= is_at_limit | is_settled | ~(scores[:, 0] > -math.inf)

        first_rows = torch.arange(0, utterance_count * beam_count, beam_count, device=scores.device)[:, None]
        self.parent_rows.copy_(first_rows + choices // self.vocabulary_size)
        self.last_tokens.copy_(choices % self.vocabulary_size)
        self.scores.copy_(scores)
        self.step += 1

    def select_utterances(self, indices: Tensor) -> None:
        """Keep only the active utterances at `indices`. The histories keep all utterances."""
        self.utterances = self.utterances[indices]
        self.max_tokens = self.max_tokens[indices]
        self.scores = self.scores[indices]
        self.parent_rows = self.parent_rows[indices]
        self.last_tokens = self.last_tokens[indices]
        self.best_scores = self.best_scores[indices]
        self.ended_counts = self.ended_counts[indices]
        self.is_done = self.is_done[indices]

    def backtrack(self, step_count: int) -> list[Hypothesis]:
        """Return each utterance's best hypothesis, which is empty if none ended."""
        best_parents, choices, scores = (
            history[:step_count].cpu().numpy()
            for history in (self.best_parent_history, self.choice_history, self.score_history)
        )
        utterances = np.arange(best_parents.shape[1])
        lengths = ((best_parents >= 0) * np.arange(step_count)[:, None]).max(0)
        beams = best_parents[lengths, utterances].clip(min=0)
        tokens = np.zeros((len(utterances), step_count), np.int64)
        cumulative_scores = np.zeros((len(utterances), step_count + 1), np.float32)
        for step in reversed(range(lengths.max())):
            rows = utterances[step < lengths]
            cumulative_scores[rows, step + 1] = scores[step, rows, beams[rows]]
            beams[rows], tokens[rows, step] = np.divmod(choices[step, rows, beams[rows]], self.vocabulary_size)
        return [
            Hypothesis(row_tokens[:length].tolist(), row_scores[:length].tolist())
            for row_tokens, row_scores, length in zip(tokens, np.diff(cumulative_scores), lengths, strict=True)
        ]


def beam_search(
    stepper: Stepper, end_token: int, max_tokens: Sequence[int], beam_size: int, length_penalty: float
) -> list[Hypothesis]:
    """Return each utterance's hypothesis with the best log-probability / length ** `length_penalty`.

    Lengths, and each utterance's limit in `max_tokens`, include `end_token`, which is left out of the result.
    A `beam_size` of 1 is greedy decoding.
    """
    _reserve_tokens(stepper, 1)
    state = _SearchState(max_tokens, beam_size, end_token, length_penalty, stepper.log_probabilities(None))
    device = state.scores.device
    is_gpu = device.type == "cuda"
    uses_graph = is_gpu and getattr(stepper, "supports_cuda_graph", False)
    graph = None

    def run_step(kept_utterances: Tensor | None = None) -> None:
        stepper.keep(state.parent_rows.flatten(), kept_utterances)
        state.advance(stepper.log_probabilities(state.last_tokens.flatten().clone()))

    step_count = 1
    while len(open_indices := np.flatnonzero(~state.is_done.cpu().numpy())):
        next_poll_step = min(step_count + (_GPU_POLL_STEPS if is_gpu else 1), max(max_tokens))
        # Capturing a graph costs several steps, so finished utterances stay until they are half of the batch.
        active_count = len(state.is_done)
        shrink_threshold = active_count // 2 if uses_graph else active_count - 1
        kept_utterances = None
        if len(open_indices) <= shrink_threshold:
            kept_utterances = to_device(open_indices, device)
            state.select_utterances(kept_utterances)
        has_reallocated = _reserve_tokens(stepper, next_poll_step)
        if has_reallocated or kept_utterances is not None or graph is None:
            run_step(kept_utterances)
            step_count += 1
            graph = capture_cuda_graph(run_step, device) if uses_graph else None
        for _ in range(step_count, next_poll_step):
            if graph:
                graph.replay()
            else:
                run_step()
        step_count = next_poll_step
    return state.backtrack(step_count)
