"""A speech recognizer: a bidirectional GRU, trained with CTC on characters."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from panurge_example.settings import CHARACTERS_FILE, GruCtcSettings
from panurge_models.ctc import why_too_long
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.masking import Seeds
from panurge_models.model import Head
from panurge_models.settings import DecodeSettings
from panurge_models.steno.lattice import Lattice
from panurge_models.words import Word


class Characters:
    """The vocabulary. `texts` holds the text of each CTC label, and label 0 is the blank."""

    def __init__(self, settings: GruCtcSettings, files: Mapping[str, bytes]) -> None:
        self.texts = ["", *json.loads(files[CHARACTERS_FILE])]

    @classmethod
    def learn(
        cls, settings: GruCtcSettings, texts: Sequence[Texts], encoder: EncoderSpec, folder: Path
    ) -> dict[str, bytes]:
        """Return the files that define the vocabulary of the training `texts`. `__init__` receives them."""
        characters = sorted({character for text in texts for character in text.transcript})
        return {CHARACTERS_FILE: json.dumps(characters).encode()}

    def encode(self, transcript: str) -> list[int]:
        return [self.texts.index(character) for character in transcript]

    def why_unusable(self, texts: Texts, frames: int, frames_per_second: float) -> str | None:
        """Return the reason to exclude an utterance from training, if there is one."""
        if not set(texts.transcript) <= set(self.texts):
            return "with a character that the inherited vocabulary lacks"
        return why_too_long(self.encode(texts.transcript), frames)


class GruCtc(Head):
    """The head. `states` is (batch, frames, layers, width), and `frames` holds the length of each utterance."""

    def __init__(self, settings: GruCtcSettings, encoder: EncoderSpec, characters: Characters) -> None:
        super().__init__()
        self.characters = characters
        self.frames_per_second = encoder.frames_per_second
        self.gru = nn.GRU(len(encoder.layers) * encoder.width, settings.width, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * settings.width, len(characters.texts))

    def compute_log_probabilities(self, states: Tensor, frames: Tensor) -> Tensor:
        # Packing keeps the padding out of the GRU, so that an utterance's output does not depend on its batch.
        packed = pack_padded_sequence(states.flatten(2).float(), frames, batch_first=True, enforce_sorted=False)
        packed_outputs, _ = self.gru(packed)
        outputs, _ = pad_packed_sequence(packed_outputs, batch_first=True)
        return self.out(outputs).float().log_softmax(-1)

    def forward(
        self, states: Tensor, frames: Tensor, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        """Return the loss summed over the batch, and the number of labels that it is averaged over."""
        labels = [torch.tensor(self.characters.encode(text.transcript)) for text in texts]
        label_counts = torch.tensor([len(row) for row in labels])
        scores = self.compute_log_probabilities(states, frames).transpose(0, 1)
        loss = F.ctc_loss(scores, torch.cat(labels).to(states.device), frames, label_counts, reduction="sum")
        return loss, int(label_counts.sum())

    def words(self, states: Tensor, frames: Tensor, settings: DecodeSettings) -> list[list[Word]]:
        """Decode greedily. `Lattice.words` collapses a CTC path into words with times and confidences."""
        best = self.compute_log_probabilities(states, frames).max(-1)
        scores = best.values.cpu().numpy()
        labels = best.indices.cpu().numpy()
        paths = [
            Lattice(np.arange(frame_count), labels[row, :frame_count], scores[row, :frame_count])
            for row, frame_count in enumerate(frames.tolist())
        ]
        return [path.words(self.characters.texts, self.frames_per_second) for path in paths]
