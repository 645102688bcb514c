"""Text generation with a Whisper model, for baselines and for labelling teachers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from panurge_models.audio.io import SAMPLE_RATE


@torch.inference_mode()
def generate_with_whisper(
    model: Any,
    processor: Any,
    waveforms: Sequence[np.ndarray],
    language: str | None,
    task: str = "transcribe",
    long_form: bool = False,
    **generation_options: Any,
) -> list[str]:
    """Generate one text for each of `waveforms`, without sampling.

    Args:
        language: The ISO code of the speech, or None to detect it. An English-only model takes no language or task.
        long_form: Use Whisper's sequential algorithm for audio over 30 s, where each window starts at the last
            timestamp of the previous one.
        generation_options: Passed to `model.generate`.
    """
    feature_options: dict[str, Any] = {}
    options: dict[str, Any] = {"do_sample": False, "return_timestamps": long_form}
    if long_form:
        feature_options = {"truncation": False, "padding": "longest"}
    else:
        options["force_unique_generate_call"] = True
    if getattr(model.generation_config, "is_multilingual", True) and hasattr(model.generation_config, "lang_to_id"):
        options |= {"language": language, "task": task}
    inputs = processor(
        list(waveforms), sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **feature_options
    )
    token_ids = model.generate(**inputs.to(model.device, model.dtype), **options, **generation_options)
    return processor.batch_decode(token_ids, skip_special_tokens=True)
