"""A tiny random translator, and reference scores for testing its search."""

import itertools
from types import SimpleNamespace

import torch

from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.translator.head import Translator
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.vocabulary import END, START

FRAME_COUNTS = [9, 30, 4, 17, 1]


def build_tiny_translator(seed, piece_count, **model_keys):
    """Return a translator whose hypotheses have many lengths, and the states of each utterance of FRAME_COUNTS."""
    torch.manual_seed(seed)
    sizes = {"decoder": {"layers": 2, "heads": 2, "width": 8}, "adapter": {"layers": 1, "stack_frames": 2}}
    model = Translator(
        TranslatorSettings(kind="translator", encoder="any", **sizes, **model_keys),
        SimpleNamespace(layers=[0], width=6, fused=[], frames_per_second=50.0),
        SimpleNamespace(pieces=range(piece_count), labels={}),
    )
    for parameter in model.layers.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    model.embedding.data *= 3
    padded_states = torch.randn(len(FRAME_COUNTS), max(FRAME_COUNTS), 1, 6)
    states = [padded[:frame_count] for padded, frame_count in zip(padded_states, FRAME_COUNTS, strict=True)]
    return model.eval().requires_grad_(False), states


def pack_states(states):
    packed = PackedBatch.from_sequences(states)
    return packed.values, packed.layout


def compute_next_token_scores(model, utterance_states, hypotheses):
    """Return, for each of `hypotheses`, the log-probabilities that follow each of its prefixes, without a cache."""
    speech = model.adapter(*pack_states([utterance_states])).values
    tokens = PackedBatch.from_sequences([torch.tensor([START, *hypothesis]) for hypothesis in hypotheses])
    logits = model.compute_logits(PackedBatch.from_sequences([speech] * len(hypotheses)), tokens)
    return tokens.with_values(logits.log_softmax(-1)).split()


def score_all_hypotheses(model, utterance_states, max_tokens):
    """Map every possible hypothesis to its log-probability. That, and `max_tokens`, include the end token."""
    pieces = range(END + 1, len(model.embedding))
    hypotheses = [tokens for length in range(max_tokens) for tokens in itertools.product(pieces, repeat=length)]
    all_scores = compute_next_token_scores(model, utterance_states, hypotheses)
    return {
        tokens: float(scores[range(len(scores)), [*tokens, END]].sum())
        for tokens, scores in zip(hypotheses, all_scores, strict=True)
    }
