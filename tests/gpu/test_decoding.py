import warnings
from pathlib import Path

import pytest
import torch

from panurge_models.encoders.loading import describe_encoder
from panurge_models.ops.kernels import Kernels, autocast
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.settings import DecodeSettings
from tests.support.models import build_translator

pytestmark = pytest.mark.slow

FRAME_COUNTS = [9, 130, 4, 17, 1, 60, 33, 80]


@torch.no_grad()
def run_search(device, kernels, beam_size, token_limits, precision="fp32", **model_settings):
    """Return the hypotheses of a randomly initialized decoder, and the number of synchronizations."""
    spec = describe_encoder("log-mel", Path(), None, "log-mel", "last")
    head = build_translator(spec, 40, decoder={"layers": 2, "heads": 2, "width": 32}, **model_settings)
    for parameter in head.layers.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    head.to(device).eval()
    states = torch.randn(sum(FRAME_COUNTS), 1, 80).to(device)
    settings = DecodeSettings(beam_size=beam_size, ctc_weight=model_settings.get("translation_ctc_weight", 0.0))
    with autocast(device, precision), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            hypotheses = head.search(states, SequenceLayout(FRAME_COUNTS, device, kernels), token_limits, settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return hypotheses, sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("beam_size", "model_settings"), [(1, {}), (5, {}), (3, {"translation_ctc_weight": 0.3})])
def test_replayed_search_finds_the_hypotheses_of_the_reference(device, beam_size, model_settings):
    token_limits = [5, 90, 12, 20, 3, 45, 9, 70]
    actual, expected = (
        run_search(device, kernels, beam_size, token_limits, **model_settings)[0]
        for kernels in (Kernels.FAST, Kernels.REFERENCE)
    )
    assert [hypothesis.tokens for hypothesis in actual] == [hypothesis.tokens for hypothesis in expected]
    assert len({len(hypothesis.tokens) for hypothesis in expected}) > 3
    for actual_hypothesis, expected_hypothesis in zip(actual, expected, strict=True):
        assert actual_hypothesis.log_probabilities == pytest.approx(expected_hypothesis.log_probabilities, abs=1e-3)


def test_search_synchronizes_every_few_steps(device):
    hypotheses, synchronization_count = run_search(device, Kernels.FAST, 5, [120] * len(FRAME_COUNTS), "fp16")
    step_count = max(len(hypothesis.tokens) for hypothesis in hypotheses)
    assert step_count > 60
    assert synchronization_count < step_count / 4
