"""Times transformers' `Seq2SeqTrainer` on the benchmark's translator, at the largest batches that fit.

usage: python -m benchmarks.speed.trainer WORKLOAD SIZES

It prepares its data, prints "ready", and trains once it reads a line.
"""

import gc
import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.speed.peer_model import DEVICE, PeerTranslator, extract_features, load_peer_encoder, read_split
from benchmarks.speed.workload import SIZES, Sizes
from panurge.training.devices import synchronize_device
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.loading import describe_encoder
from panurge_models.model import IGNORED_TARGET, build_head
from panurge_models.translator.head import Translator
from panurge_models.translator.settings import TranslatorSettings
from panurge_models.translator.vocabulary import END, TranslatorVocabulary

logger = logging.getLogger(__name__)

_LOADER_WORKERS = 4


class TrainingSetup(NamedTuple):
    model: PeerTranslator
    items: list[dict[str, Any]]
    head: Translator
    """Panurge's head, whose parameters `model` shares."""


class _TrainingTimer(TrainerCallback):
    """Times from the first update to the last, which excludes the startup of the loader's workers."""

    start_time = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = self.start_time or time.perf_counter()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        synchronize_device(DEVICE)
        self.seconds = time.perf_counter() - self.start_time


class _SortingTrainer(Seq2SeqTrainer):
    def _get_train_sampler(self, *_: Any) -> Any:
        # `group_by_length` sorts 50 updates at a time in a real corpus, but only a quarter of a small one.
        lengths = [len(item["waveform"]) for item in self.train_dataset]
        return LengthGroupedSampler(len(lengths), lengths=lengths)


def collate_batch(items: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    labels = pad_sequence([item["labels"] for item in items], batch_first=True, padding_value=IGNORED_TARGET)
    return extract_features([item["waveform"] for item in items]) | {"labels": labels}


def time_epoch(model: PeerTranslator, items: list[dict[str, Any]], batch_size: int, effective_batch: int) -> float:
    """Return the audio seconds per second of one epoch over `items`."""
    is_gpu = DEVICE.type == "cuda"
    has_bf16 = is_gpu and torch.cuda.get_device_capability() >= (8, 0)
    timer = _TrainingTimer()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = Seq2SeqTrainingArguments(
            scratch,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=effective_batch // batch_size,
            num_train_epochs=1,
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            bf16=has_bf16,
            fp16=is_gpu and not has_bf16,
            use_cpu=not is_gpu,
            dataloader_num_workers=_LOADER_WORKERS if is_gpu else 0,
            dataloader_multiprocessing_context="fork" if is_gpu else None,
            dataloader_pin_memory=is_gpu,
            remove_unused_columns=False,
            logging_nan_inf_filter=False,  # it would synchronize at each batch
            save_strategy="no",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # by default it uses every visible GPU
        trainer = _SortingTrainer(model, arguments, collate_batch, items, callbacks=[timer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return sum(len(item["waveform"]) for item in items) / SAMPLE_RATE / timer.seconds


def prepare_training(workload: Path, sizes: Sizes) -> TrainingSetup:
    waveforms, translations = read_split(workload / "corpus", "train")
    settings = TranslatorSettings(kind="translator", encoder="any", decoder=sizes.translator.get("model.decoder", {}))
    spec = describe_encoder("wav2vec2", workload / "wav2vec2", None, "", "last")
    texts = [SimpleNamespace(translation=translation) for translation in translations]
    head = build_head(settings, spec, TranslatorVocabulary.learn(settings, texts, spec, workload))
    items = [
        {"waveform": waveform, "labels": torch.tensor([*head.vocabulary.encode_pieces(translation), END])}
        for waveform, translation in zip(waveforms, translations, strict=True)
    ]
    return TrainingSetup(PeerTranslator(load_peer_encoder(workload), head), items, head)


def time_batches(model: PeerTranslator, items: list[dict[str, Any]], batches: tuple[int, ...]) -> dict[str, Any]:
    """Time an epoch at each effective batch of `batches`, halving the micro-batch until it fits in memory."""
    results: dict[str, Any] = {}
    max_size = max(batches)
    for effective_batch in batches:
        size = min(effective_batch, max_size)
        while True:
            try:
                if size not in (result["batch_size"] for result in results.values()):
                    time_epoch(model, items, size, size)  # cuDNN plans each shape in this one
                speed = time_epoch(model, items, size, effective_batch)
                break
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                logger.debug("Out of memory at batch size %d", size, exc_info=True)
            size //= 2
            max_size = size
            model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
        results[f"batch-{effective_batch}"] = {"audio_seconds_per_second": speed, "batch_size": size}
    return results


def main() -> None:
    sizes = SIZES[sys.argv[2]]
    setup = prepare_training(Path(sys.argv[1]), sizes)
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(time_batches(setup.model, setup.items, sizes.batches)))


if __name__ == "__main__":
    main()
