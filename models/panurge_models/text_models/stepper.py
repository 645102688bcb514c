"""Runs a transformers model one token at a time, for beam search."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from panurge_models.ops.packed_batch import to_device


class TextModelStepper(ABC):
    """A `Stepper` that holds the key-value cache of `model`, and never generates `suppressed_tokens`."""

    def __init__(self, model: Any, suppressed_tokens: list[int], device: torch.device) -> None:
        self.model = model
        self.suppressed_tokens = to_device(torch.tensor(suppressed_tokens, dtype=torch.long), device)
        self.cache: Any = None

    @abstractmethod
    def prepare_inputs(self, last_tokens: Tensor | None) -> dict[str, Any]:
        """Advance by `last_tokens`, which is None at the first step, and return the model's keyword arguments."""

    @abstractmethod
    def select_rows(self, rows: Tensor) -> None:
        """Reorder to `rows` whatever `prepare_inputs` holds for each hypothesis."""

    def log_probabilities(self, last_tokens: Tensor | None) -> Tensor:
        output = self.model(**self.prepare_inputs(last_tokens), cache=self.cache, use_cache=True)
        self.cache = output.cache
        return output.logits[:, -1].float().log_softmax(-1).index_fill_(1, self.suppressed_tokens, -math.inf)

    def keep(self, rows: Tensor, utterances: Tensor | None) -> None:
        self.cache.reorder_cache(rows)
        self.select_rows(rows)
