"""CTC prefix scores, for joint CTC and attention decoding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from panurge_models.ops.packed_batch import make_valid_frame_mask, to_device

# Keeps each probability within the range of fp32.
_MIN_LOG_PROBABILITY = -60.0


def _prepend(values: Tensor, first_value: float) -> Tensor:
    return F.pad(values, (1, 0), value=first_value)


def _solve_forward_recursion(entering: Tensor, scores: Tensor) -> Tensor:
    """Solve x[t + 1] = (x[t] + entering[t]) * scores[t] from x[0] = 0, with all three in log space."""
    cumulative_scores = _prepend(scores.cumsum(-1), 0)
    solution = cumulative_scores[..., 1:] + (entering - cumulative_scores[..., :-1]).logcumsumexp(-1)
    return _prepend(solution, -math.inf)


class CtcPrefixScorer:
    """A `Stepper` that scores each next token by the CTC probability of the prefix that it would complete.

    For each hypothesis and each t, it holds the log-probability that the first t positions collapse to exactly that
    hypothesis.

    Args:
        logits: The CTC layer's output, (utterances, positions, vocabulary).
        lengths: The number of valid positions of each utterance.
        blank: The CTC blank.
        end: The token that ends a hypothesis.
    """

    def __init__(self, logits: Tensor, lengths: Tensor, blank: int, end: int) -> None:
        self.output_device = logits.device
        if logits.is_mps:
            logits = logits.cpu()  # MPS has no fp64
        self.probabilities = logits.float().log_softmax(-1).clamp(min=_MIN_LOG_PROBABILITY).exp()
        self.is_valid = make_valid_frame_mask(lengths, logits)
        self.lengths = to_device(lengths, logits.device)
        self.blank = blank
        self.end = end
        self.last_tokens = torch.full((len(logits), 1), blank, device=logits.device)
        # (utterances, hypotheses, positions + 1): the paths that end in a blank, and those that end in the last token.
        self.blank_paths = _prepend(self._gather_scores(self.last_tokens).cumsum(-1), 0)
        self.token_paths = torch.full_like(self.blank_paths, -math.inf)

    def _gather_scores(self, tokens: Tensor) -> Tensor:
        """Return the log-probability of each hypothesis' token at each position. Their long sums need fp64."""
        indices = tokens[:, None].expand(-1, self.probabilities.shape[1], -1)
        return self.probabilities.gather(2, indices).mT.double().log()

    def _select_extendable(self, paths: Tensor) -> Tensor:
        """Return the scores of the `paths` that a valid position follows, and -inf for the others."""
        return paths[..., :-1].masked_fill(~self.is_valid[:, None], -math.inf)

    def _extend_hypotheses(self, tokens: Tensor, token_scores: Tensor) -> None:
        # A token can follow itself only after a blank.
        is_repeat = (tokens == self.last_tokens)[..., None]
        entering = self.blank_paths.logaddexp(self.token_paths.masked_fill(is_repeat, -math.inf))
        self.token_paths = _solve_forward_recursion(entering[..., :-1], token_scores)
        blank_scores = self._gather_scores(torch.full_like(tokens, self.blank))
        self.blank_paths = _solve_forward_recursion(self.token_paths[..., :-1], blank_scores)
        self.last_tokens = tokens

    def log_probabilities(self, last_tokens: Tensor | None) -> Tensor:
        if last_tokens is None:
            last_token_scores = self._gather_scores(self.last_tokens)
        else:
            tokens = last_tokens.to(self.last_tokens.device).view(self.last_tokens.shape)
            last_token_scores = self._gather_scores(tokens)
            self._extend_hypotheses(tokens, last_token_scores)

        # Sum over the position at which the next token starts, for all tokens at once, as a matrix product.
        all_paths = self.blank_paths.logaddexp(self.token_paths)
        entering = self._select_extendable(all_paths)
        max_score = entering.amax(-1, keepdim=True).nan_to_num(neginf=0)
        with torch.autocast(self.probabilities.device.type, enabled=False):  # fp16 would round rare tokens to zero
            prefix_scores = ((entering - max_score).exp().float() @ self.probabilities).double().log() + max_score
        repeat_scores = (self._select_extendable(self.blank_paths) + last_token_scores).logsumexp(-1, keepdim=True)
        prefix_scores.scatter_(2, self.last_tokens[..., None], repeat_scores)
        prefix_scores[..., self.blank] = -math.inf
        prefix_scores[..., self.end] = all_paths.take_along_dim(self.lengths[:, None, None], 2)[..., 0]

        # A prefix's probability is the sum over its continuations, so normalizing gives the conditional probability.
        # That is NaN for a hypothesis that has no continuation, which a beam may hold.
        conditional_scores = prefix_scores.log_softmax(-1).nan_to_num(-math.inf, neginf=-math.inf)
        return conditional_scores.flatten(0, 1).float().to(self.output_device)

    def keep(self, rows: Tensor, utterances: Tensor | None) -> None:
        if utterances is not None:
            utterances = utterances.to(self.last_tokens.device)
            self.probabilities = self.probabilities[utterances]
            self.is_valid = self.is_valid[utterances]
            self.lengths = self.lengths[utterances]

        def select_rows(values: Tensor) -> Tensor:
            return values.flatten(0, 1)[rows.to(values.device)].unflatten(0, (len(self.lengths), -1))

        self.last_tokens = select_rows(self.last_tokens)
        self.blank_paths = select_rows(self.blank_paths)
        self.token_paths = select_rows(self.token_paths)
