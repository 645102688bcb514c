"""The benchmark's translator, built from transformers' own classes: wav2vec2, then a Pegasus decoder."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    PegasusConfig,
    PegasusForConditionalGeneration,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2Model,
)
from transformers.modeling_outputs import BaseModelOutput

from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.transformer import compute_sinusoids
from panurge_models.translator.head import Translator
from panurge_models.translator.vocabulary import END, START, UNKNOWN

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def read_split(corpus: Path, split: str) -> tuple[list[np.ndarray], list[str]]:
    """Return the waveforms and the translations of `split`."""
    with (corpus / f"{split}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    waveforms = [soundfile.read(corpus / row["audio"], dtype="float32")[0] for row in rows]
    return waveforms, [row["translation"] for row in rows]


def load_peer_encoder(workload: Path) -> Wav2Vec2Model:
    # By default, a GPU downloads kernels from the Hub, which fails offline.
    return Wav2Vec2Model.from_pretrained(workload / "wav2vec2", use_kernels=False)


def extract_features(waveforms: list[np.ndarray]) -> dict[str, Tensor]:
    """Standardize and pad `waveforms`. Whole seconds let cuDNN reuse its plans."""
    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)
    options = {"padding": True, "pad_to_multiple_of": SAMPLE_RATE, "return_tensors": "pt"}
    return dict(extractor(waveforms, sampling_rate=SAMPLE_RATE, **options))


def convert_decoder(head: Translator) -> PegasusForConditionalGeneration:
    """Return a Pegasus whose decoder has the weights of `head`. Its encoder is not used.

    The architectures match: pre-norm, with sinusoidal positions and a scaled, tied embedding.
    """
    piece_count, width = head.embedding.shape
    config = PegasusConfig(
        vocab_size=piece_count,
        d_model=width,
        encoder_layers=0,
        decoder_layers=len(head.layers),
        decoder_attention_heads=width // head.head_width,
        decoder_ffn_dim=4 * width,
        dropout=head.dropout.p,
        scale_embedding=True,
        decoder_start_token_id=START,
        forced_eos_token_id=None,
    )
    model = PegasusForConditionalGeneration(config)
    decoder = model.model.decoder
    for target, source in zip(decoder.layers, head.decoder_layers, strict=True):
        pairs = (target.self_attn, source.attention), (target.encoder_attn, source.speech_attention)
        for attention, projections in pairs:
            attention.q_proj = projections.query
            attention.out_proj = projections.out
            weights = projections.key_value.weight.detach().chunk(2)
            for linear, weight in zip((attention.k_proj, attention.v_proj), weights, strict=True):
                linear.weight = nn.Parameter(weight.clone())
                linear.bias = None
        target.self_attn_layer_norm = source.attention_norm
        target.encoder_attn_layer_norm = source.speech_norm
        target.final_layer_norm, target.fc1, target.fc2 = source.feed_forward.values()
    decoder.embed_tokens.weight = model.lm_head.weight = head.embedding
    decoder.embed_positions.weight.data = compute_sinusoids(torch.arange(config.max_position_embeddings), width)
    decoder.layer_norm = head.norm
    return model


class PeerTranslator(nn.Module):
    sinusoids: Tensor

    def __init__(self, encoder: Any, head: Translator) -> None:
        """`encoder` is a `Wav2Vec2Model`. The model shares the parameters of `head`, which has no adapter layers."""
        super().__init__()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for each shape, which is 7 x slower
        encoder.freeze_feature_encoder()
        self.encoder = encoder
        self.project = head.adapter.project
        self.dropout = nn.Dropout(head.dropout.p)
        self.norm = head.adapter.norm
        self.decoder = convert_decoder(head)
        self.register_buffer("sinusoids", compute_sinusoids(torch.arange(2048), head.embedding.shape[1]))

    def encode(self, input_values: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """Return the decoder's arguments for the speech."""
        states = self.encoder(input_values.to(self.sinusoids.dtype), attention_mask).last_hidden_state
        hidden = self.project(F.layer_norm(states, states.shape[2:])) + self.sinusoids[: states.shape[1]]
        mask = self.encoder._get_feature_vector_attention_mask(states.shape[1], attention_mask)
        return {"encoder_outputs": BaseModelOutput(self.norm(self.dropout(hidden))), "attention_mask": mask.long()}

    def forward(self, input_values: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.decoder(**self.encode(input_values, attention_mask), labels=labels, use_cache=False).loss}

    def generate(self, waveforms: list[np.ndarray], beam_size: int, max_tokens: int) -> list[list[int]]:
        features = {name: tensor.to(self.sinusoids.device) for name, tensor in extract_features(waveforms).items()}
        config = GenerationConfig(
            num_beams=beam_size,
            max_new_tokens=max_tokens,
            decoder_start_token_id=START,
            eos_token_id=END,
            pad_token_id=END,
            suppress_tokens=[UNKNOWN, START],
        )
        rows = self.decoder.generate(**self.encode(**features), generation_config=config)[:, 1:].tolist()
        return [row[: row.index(END)] if END in row else row for row in rows]
