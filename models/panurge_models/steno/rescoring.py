"""Rescores an utterance's n-best list with a causal LLM, which sees the whole sentence, unlike a 4-gram."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import make_valid_frame_mask
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.steno.lattice import Lattice
from panurge_models.steno.lm_decoder import Candidate, align_candidate, search_n_best
from panurge_models.text_models.loading import CAUSAL_LM, get_context_length, load_model
from panurge_models.text_models.tokenizer import TextTokenizer

# The logits of this many tokens take 1 GB with Gemma's vocabulary.
_MAX_BATCH_TOKENS = 1024


class Rescorer:
    """Scores texts with the causal LLM in `directory`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.tokens = TextTokenizer(directory)
        self.device = device
        tokenizer = self.tokens.tokenizer
        self.start_token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if self.start_token is None:
            raise InputError(
                f"{self.tokens.name} cannot rescore: its tokenizer has neither a BOS nor an EOS token to start a text."
            )
        self.model = load_model(directory, CAUSAL_LM).to(device)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> list[float]:
        """Return the log-probability of each of `texts` as a line of its own.

        All scores are 0 if there is only one text, or if any text exceeds the LLM's context.
        """
        sequences = [torch.tensor([self.start_token, *self.tokens.encode(f"{text}\n")]) for text in texts]
        max_length = max(map(len, sequences))
        if len(sequences) == 1 or max_length > get_context_length(self.tokens.config):
            return [0.0] * len(sequences)
        batch_size = max(1, _MAX_BATCH_TOKENS // max_length)
        scores = []
        for start in range(0, len(sequences), batch_size):
            scores += self._score_batch(sequences[start : start + batch_size])
        return scores

    def _score_batch(self, sequences: list[Tensor]) -> list[float]:
        tokens = pad_sequence(sequences, batch_first=True).to(self.device)
        logits = self.model(input_ids=tokens[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        losses = losses.view(len(sequences), -1)
        target_counts = torch.tensor([len(sequence) - 1 for sequence in sequences])
        return (-losses * make_valid_frame_mask(target_counts, losses)).sum(1).tolist()


def load_rescorer(lm_directory: str, device: torch.device) -> Rescorer:
    """Return the rescorer of the language model in `lm_directory`. It is cached until its llm.json changes."""
    return _load_cached_rescorer(lm_directory, lm_files.read_llm_reference(Path(lm_directory)), device)


@lru_cache(1)
def _load_cached_rescorer(lm_directory: str, llm: Pretrained | None, device: torch.device) -> Rescorer:
    return Rescorer(lm_files.resolve_llm_directory(Path(lm_directory)), device)


def select_best_candidate(
    candidates: Sequence[Candidate], llm_scores: Sequence[float], llm_weight: float, word_bonus: float
) -> Candidate:
    """Return the candidate with the best combined score, or the first if the LLM has no weight or gave no scores."""
    if not llm_weight or not any(llm_scores):
        return candidates[0]
    combined_scores = [
        candidate.score + llm_weight * llm_score + word_bonus * len(candidate.text.split())
        for candidate, llm_score in zip(candidates, llm_scores, strict=True)
    ]
    return candidates[combined_scores.index(max(combined_scores))]


def search_rescored_path(
    lattice: Lattice, texts: Sequence[str], settings: DecodeSettings, device: torch.device
) -> Lattice:
    """Return the path through `lattice` of the best candidate after rescoring. `texts` gives each unit's text."""
    candidates = search_n_best(lattice, texts, settings)
    rescorer = load_rescorer(str(settings.lm), device)
    llm_scores = rescorer([candidate.text for candidate in candidates])
    best = select_best_candidate(candidates, llm_scores, settings.llm_weight or 0, settings.llm_bonus or 0)
    return align_candidate(lattice, best, texts)
