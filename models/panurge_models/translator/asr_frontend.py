"""A trained Sténo in front of a translator's adapter, which reads either its hidden states or its predicted units."""

import json
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.steno.ctc_loss import get_slice_frames
from panurge_models.steno.head import Steno
from panurge_models.steno.settings import StenoSettings
from panurge_models.steno.symbols import BLANK
from panurge_models.steno.vocabulary import UnitVocabulary
from panurge_models.translator.settings import RECOGNIZER_FILE, TranslatorSettings


class _SoftUnitEmbedding(nn.Linear):
    """Sténo's output layer, used as an embedding table. It is a module so that ZeRO-3 gathers its weights."""

    def forward(self, outputs: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return, for each of `outputs`, the expected unit embedding and the most likely unit."""
        embeddings = []
        best_units = []
        for rows in outputs.split(get_slice_frames(self.out_features, outputs.device)):
            logits = super().forward(rows).float()
            embeddings.append(logits.softmax(1) @ self.weight)
            best_units.append(logits.argmax(1))
        return torch.cat(embeddings).float(), torch.cat(best_units)


def merge_repeats(vectors: PackedBatch, units: Tensor) -> PackedBatch:
    """Collapse the CTC path `units`: drop its blanks, and replace each run of one unit by the sum of its `vectors`.

    An utterance of blanks alone becomes a single zero vector.
    """
    layout = vectors.layout
    is_unit = units != BLANK
    starts_run = (is_unit & ((units != units.roll(1)) | (layout.positions == 0))).long()
    run_counts = layout.sum_rows(starts_run)
    merged_layout = layout.with_lengths(run_counts.clamp(min=1).tolist())
    # Each frame's run, numbered from 0 within its utterance.
    run_indices = (starts_run.cumsum(0) - layout.broadcast(run_counts.cumsum(0) - run_counts) - 1).clamp(min=0)
    sums = vectors.values.new_zeros(merged_layout.row_count, vectors.values.shape[1])
    merged_rows = layout.broadcast(merged_layout.offsets) + run_indices
    sums.index_add_(0, merged_rows, torch.where(is_unit[:, None], vectors.values, 0))
    return PackedBatch(sums, merged_layout)


class AsrFrontend(Steno):
    """The Sténo that the translator's vocabulary `files` describe. It is frozen if the translator reads its units."""

    def __init__(self, settings: TranslatorSettings, encoder: EncoderSpec, files: Mapping[str, bytes]) -> None:
        dropout_rates = dict.fromkeys(["dropout", "input_dropout"], settings.recogniser_dropout)
        steno_settings = StenoSettings.model_validate(json.loads(files[RECOGNIZER_FILE]) | dropout_rates)
        super().__init__(steno_settings, encoder, UnitVocabulary(steno_settings, files))
        self.encoder_layer_count = len(encoder.layers)
        self.outputs_units = settings.from_recogniser == "units"
        if self.outputs_units:
            self.width = steno_settings.reader.text_width
            self.head = _SoftUnitEmbedding(self.head.in_features, self.head.out_features)  # type: ignore[assignment]
            self.requires_grad_(False)
        else:
            self.width = steno_settings.reader.width
            del self.proj_text, self.head

    def initialize_from_other_kind(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def forward(self, states: Tensor, frames: SequenceLayout) -> PackedBatch:  # type: ignore[override]
        """Return (positions, `self.width`), with a position for each predicted unit or for each frame."""
        if not self.outputs_units:
            main_states = states[:, : self.encoder_layer_count]  # the layers of fused encoders follow
            return PackedBatch(self.run_reader(main_states, frames), frames)
        outputs = self.compute_outputs(states, frames)
        embeddings, units = self.head(outputs.values)
        merged = merge_repeats(outputs.with_values(embeddings), units)
        return merged.with_values(F.layer_norm(merged.values, [self.width]))
