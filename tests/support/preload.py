"""Imports what every test worker needs, once, in the fork server."""

import gc
import importlib
import os

os.environ["DS_ACCELERATOR"] = os.environ.get("TEST_DEVICE", "cpu")

_MODULES = [
    "sacrebleu",
    "jiwer",
    "pytest",
    "tests.support.trials",
    "tests.support.encoders",
    *(f"panurge_models.encoders.{family}" for family in ("wav2vec2", "whisper", "gemma", "pantagruel")),
    *(f"transformers.models.{family}.modeling_{family}" for family in ("wav2vec2", "llama", "t5")),
    "peft",
    "panurge_models.speech_llm.head",
    "panurge_models.translator.head",
]
# pyarrow and DeepSpeed import these lazily, during training.
_LAZY_MODULES = [
    "pandas",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.muon.muon_optimizer",
]

for name in _MODULES:
    importlib.import_module(name)
importlib.import_module("panurge.training.optim.zero_state").load_deepspeed()
for name in _LAZY_MODULES:
    importlib.import_module(name)
gc.freeze()
