"""Tiny encoders of each family, with random weights, saved as their publishers save them."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

from panurge_models.encoders.base import NO_MASKS
from panurge_models.encoders.loading import describe_encoder, load_encoder
from panurge_models.ops.packed_batch import pack_waveforms

PANTAGRUEL = Path(__file__).with_name("pantagruel")
FAMILIES = ["wav2vec2", "xls-r", "hubert", "wavlm", "data2vec", "whisper", "gemma", "pantagruel"]


def _build_model(family, dropout):
    rates = ["hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout"]
    waveform_config = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "conv_dim": [8] * 7,
        "num_conv_pos_embedding_groups": 2,
        "num_conv_pos_embeddings": 8,
        "initializer_range": 0.2,
        "layerdrop": 0.5,
        **dict.fromkeys(rates, dropout),
    }
    if family == "wav2vec2":
        return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**waveform_config))
    if family == "xls-r":
        stable = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
        return transformers.Wav2Vec2ForPreTraining(transformers.Wav2Vec2Config(**waveform_config, **stable))
    if family == "hubert":
        return transformers.HubertModel(transformers.HubertConfig(**waveform_config))
    if family == "wavlm":
        return transformers.WavLMModel(transformers.WavLMConfig(**waveform_config))
    if family == "data2vec":
        return transformers.Data2VecAudioModel(
            transformers.Data2VecAudioConfig(**waveform_config | {"num_conv_pos_embeddings": 2})
        )
    if family == "whisper":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        config = transformers.WhisperConfig(d_model=16, init_std=0.2, dropout=dropout, encoder_layerdrop=0.5, **sizes)
        return transformers.WhisperForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 8}
    return transformers.Gemma4AudioModel(
        transformers.Gemma4AudioConfig(**sizes, subsampling_conv_channels=[128, 4], initializer_range=0.1)
    )


def write_encoder(directory, family, dropout=0.1):
    """Save an encoder of `family`, and return it as a transformers model in eval mode, or None for Pantagruel."""
    torch.manual_seed(0)
    if family != "pantagruel":
        model = _build_model(family, dropout)
        model.save_pretrained(directory)
        return model.eval()
    config = json.loads((PANTAGRUEL / "config.json").read_text())
    config |= dict.fromkeys(["encoder_dropout", "attention_dropout", "post_mlp_drop"], dropout)
    config["modalities"]["audio"]["prenet_dropout"] = dropout
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    shutil.copy(PANTAGRUEL / "model.safetensors", directory)
    # The published directories hold the authors' code.
    (directory / "modeling_pantagruel_uni.py").write_text("raise AssertionError('remote code was run')\n")
    return None


def load_test_encoder(directory, layers="last"):
    return load_encoder(describe_encoder(directory.name, directory, None, "", layers), directory)


def make_noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0.02, 0.1, round(seconds * 16_000)).astype(np.float32)


@torch.no_grad()
def encode_clips(encoder, *clips, masks=NO_MASKS):
    """Encode `clips` as one batch, and return the states of each."""
    packed = encoder(pack_waveforms(clips), masks)
    assert packed.layout.tolist() == [encoder.spec.frames(len(clip)) for clip in clips]
    return packed.split()
