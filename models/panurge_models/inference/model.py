"""Loads a pulled model, and transcribes or translates audio with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from panurge_models.encoders.base import Encoder
from panurge_models.encoders.loading import load_encoder
from panurge_models.encoders.spec import Precision
from panurge_models.errors import InputError
from panurge_models.inference.batched import get_decoding_batch_seconds, map_utterances
from panurge_models.inference.bundle import (
    BundleConfig,
    read_config,
    read_vocabulary,
    resolve_part_directories,
    to_checkpoint_tensor_name,
)
from panurge_models.inference.long_form import MIN_POOL_SECONDS, Audio, Transcript, transcribe_recordings
from panurge_models.kinds import Kind
from panurge_models.model import Frames, Head, SpeechModel, build_head, select_head_weights
from panurge_models.ops.device import resolve_device
from panurge_models.ops.kernels import DTYPES, autocast, is_ampere_or_newer
from panurge_models.ops.packed_batch import PackedBatch, pack_waveforms
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.pretrained.model_files import WEIGHTS_FILE
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.pretrained.weight_files import read_tensors
from panurge_models.settings import GREEDY, DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.text_models.loading import get_model_name
from panurge_models.words import Word, join_words
from panurge_models.writing.ensemble import EnsembleEncoder, EnsembleHead
from panurge_models.writing.head import WritingHead

_MAX_READER_THREADS = 8


class PulledModel:
    """A trained model or an ensemble, in eval mode. `panurge_models.load` returns one.

    Args:
        directory: The directory that `panurge pull` wrote.
        config: The contents of its config.json.
        device: A device name such as "cuda:1". None selects a GPU if there is one.
        lm_directory: The language model to decode with, if any.
    """

    def __init__(
        self, directory: Path, config: BundleConfig, device: str | None, lm_directory: Path | None = None
    ) -> None:
        self.directory = directory
        self.config = config
        self.name = get_model_name(directory)
        self.purpose = config.settings.purpose
        self.segmentation = config.segmentation
        self.settings = _resolve_decode_settings(config, lm_directory)
        self.lm = self.settings.lm
        self.device = resolve_device(device)
        load_modules = _load_ensemble if config.members else _load_single_model
        self.encoder, self.head = load_modules(directory, config)
        self.model = SpeechModel(config.encoder, self.encoder, self.head).to(self.device).eval()

    def transcribe(self, audio: Audio | list[Audio], **options: Any) -> Any:
        """Return the transcript of `audio`, or a list of transcripts if `audio` is a list.

        Args:
            audio: The path of a media file, or an array of 16 kHz mono floats, of any length.
            return_words: Return {"text", "words": [{"word", "start", "end", "conf"}]} in place of each text.
            beam_size: Overrides the model's beam size.
            block_seconds: Overrides the maximum duration of the blocks that a recording is split into.
            precision: fp32, bf16 or fp16. The default is half precision on a GPU, and fp32 elsewhere.
        """
        return self._run_command("transcribe", audio, **options)

    def translate(self, audio: Audio | list[Audio], **options: Any) -> Any:
        """Return the translation of `audio`. The arguments are those of `transcribe`.

        Timestamps are approximate: a block's duration is divided among its words in proportion to their lengths.
        """
        return self._run_command("translate", audio, **options)

    def _run_command(
        self, command: str, audio: Audio | list[Audio], *, return_words: bool = False, **options: Any
    ) -> Any:
        if isinstance(audio, str | Path | np.ndarray):
            return self._run_command(command, [audio], return_words=return_words, **options)[0]
        results: list[Any] = []
        for transcript in self.stream_transcripts(command, audio, **options):
            if transcript.error:
                raise transcript.error
            text = join_words(transcript.words)
            results.append({"text": text, "words": transcript.words} if return_words else text)
        return results

    def stream_transcripts(
        self,
        command: str,
        audio: Iterable[Audio],
        beam_size: int | None = None,
        block_seconds: float | None = None,
        precision: Precision | None = None,
    ) -> Iterator[Transcript]:
        """Yield the transcript of each recording in `audio` as soon as it is decoded, or the error from reading it.

        `command` is "transcribe" or "translate", and must match the model. The other arguments are as in `transcribe`.
        """
        settings = self.get_decode_settings(beam_size)
        if command != self.purpose.command:
            raise InputError(f"{self.directory} is a {self.config.settings.kind} model. Use `{self.purpose.command}`.")
        resolved_block_seconds = self._resolve_block_seconds(block_seconds)
        resolved_precision = self.resolve_precision(precision)
        decode_words = partial(self.head.words, settings=settings)

        def decode_blocks(blocks: Sequence[np.ndarray]) -> list[list[Word]]:
            sample_counts = [len(block) for block in blocks]
            return self.map_states(sample_counts, blocks.__getitem__, decode_words, resolved_precision)

        pool_seconds = max(MIN_POOL_SECONDS, get_decoding_batch_seconds(self.model, self.device))
        return transcribe_recordings(audio, resolved_block_seconds, decode_blocks, pool_seconds)

    def _resolve_block_seconds(self, block_seconds: float | None) -> float:
        max_seconds = self.config.kind.max_block_seconds
        if block_seconds is None:
            return min(self.config.block_seconds, max_seconds)
        if not 1 <= block_seconds <= max_seconds:
            raise InputError(f"block_seconds is {block_seconds:g}, but must be from 1 to {max_seconds:g} s.")
        return block_seconds

    def resolve_precision(self, precision: Precision | None) -> Precision:
        """Validate `precision`, or return the default for this device."""
        has_bf16 = is_ampere_or_newer(self.device)
        if precision is None:
            if has_bf16:
                return "bf16"
            # Many pretrained text models overflow fp16.
            uses_text_model = TEXT_MODEL_ROLE in self.config.parts or self.settings.llm_weight
            return "fp16" if self.device.type == "cuda" and not uses_text_model else "fp32"
        if precision not in DTYPES:
            raise InputError(f"precision is {precision!r}, but must be one of {', '.join(DTYPES)}.")
        if precision == "bf16" and self.device.type == "cuda" and not has_bf16:
            raise InputError(f"precision is bf16, which a {torch.cuda.get_device_name(self.device)} lacks. Use fp16.")
        return precision

    def get_decode_settings(self, beam_size: int | None) -> DecodeSettings:
        """Return the model's decoding settings, with `beam_size` in place of its own unless it is None."""
        is_greedy_only = "decode.beam_size" in self.config.settings.idle_keys(bool(self.settings.lm))
        if is_greedy_only and beam_size not in (None, 1):
            raise InputError(
                f"beam_size is {beam_size}, but this model decodes greedily: beam search needs a language model."
            )
        return self.settings.with_beam_size(beam_size)

    def decode_utterances(
        self, sample_counts: Sequence[int], read_waveform: Callable[[int], np.ndarray], passes: Sequence[DecodeSettings]
    ) -> list[list[str]]:
        """Return each utterance's hypotheses, one for each of `passes`. The other arguments are as in `map_states`."""
        return self.map_states(
            sample_counts, read_waveform, lambda states, frames: self.head.decode(states, frames, passes)
        )

    @torch.inference_mode()
    def map_states[Result](
        self,
        sample_counts: Sequence[int],
        read_waveform: Callable[[int], np.ndarray],
        process_states: Callable[[Tensor, Frames], list[Result]],
        precision: Precision = "fp32",
    ) -> list[Result]:
        """Encode utterances in batches, and return one result for each, in their original order.

        Args:
            sample_counts: The length of each utterance.
            read_waveform: Maps an utterance's index to its samples. It is called from several threads.
            process_states: Maps a batch's states and frames, as the head takes them, to a result for each utterance.
            precision: The precision of the encoder and of `process_states`.
        """

        def encode_batch(indices: np.ndarray) -> PackedBatch:
            waveforms = pack_waveforms(list(reader_pool.map(read_waveform, indices.tolist())), self.device)
            return self.model.encode(waveforms.to(self.device))

        thread_count = min(_MAX_READER_THREADS, torch.get_num_threads())
        with ThreadPoolExecutor(thread_count) as reader_pool, autocast(self.device, precision):
            return map_utterances(self.model, np.array(sample_counts), encode_batch, process_states, self.device)


def read_weights(directory: Path, kind: Kind) -> dict[str, Tensor]:
    """Return the tensors of the pulled model in `directory`, under the names that they have in a checkpoint."""
    tensors = read_tensors([directory / WEIGHTS_FILE])
    return {to_checkpoint_tensor_name(kind, name): tensor for name, tensor in tensors.items()}


def _load_single_model(directory: Path, config: BundleConfig) -> tuple[Any, Head]:
    """Return the encoder and the head of the model in `directory`."""
    spec = config.encoder
    settings = config.settings
    weights = read_weights(directory, config.kind)
    part_directories = resolve_part_directories(directory, config)
    try:
        head = build_head(settings.with_part_directories(part_directories), spec, read_vocabulary(directory, settings))
        head.load_checkpoint_tensors(select_head_weights(weights))
        encoder_directory = download_snapshot(spec.hub_id, spec.revision) if spec.hub_id else directory
        encoder = load_encoder(spec, encoder_directory, part_directories)
        if spec.hub_id and (unexpected_keys := encoder.load_tuned_weights(weights)):
            raise ValueError(f"The encoder has no tensor {unexpected_keys[0]}.")
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        detail = " ".join(str(error).split())[:300]
        raise InputError(
            f"Failed to load the model in {directory}. Its files are damaged or inconsistent, so pull it again. "
            f"{type(error).__name__}: {detail}"
        ) from error
    return encoder, head


def _load_ensemble(directory: Path, config: BundleConfig) -> tuple[Any, Head]:
    """Return the encoder and the head of the ensemble in `directory`. Identical encoders are held and run once."""
    encoders: list[Encoder] = []
    heads: list[WritingHead] = []
    first_signature = None
    for member_name in config.members:
        member_directory = directory / member_name
        member = read_config(member_directory)
        if member.members:
            raise InputError(f"{member_directory} is itself an ensemble, so it cannot be a member of one.")
        signature = (member.model, member.encoder.layers, read_vocabulary(member_directory, member.settings))
        first_signature = first_signature or signature
        if signature != first_signature:
            raise InputError(
                f"{member_directory} has other settings or another vocabulary than {config.members[0]}, "
                "the first member of its ensemble."
            )
        encoder, head = _load_single_model(member_directory, member)
        if not isinstance(head, WritingHead):
            raise InputError(
                f"Models of the kind {member.settings.kind} cannot form an ensemble: "
                "they do not generate token by token."
            )
        if encoders and _has_equal_parameters(encoder, encoders[0]):
            encoder = encoders[0]
        encoders.append(encoder)
        heads.append(head)
    is_encoder_shared = all(encoder is encoders[0] for encoder in encoders)
    combined_encoder = encoders[0] if is_encoder_shared else EnsembleEncoder(encoders)
    return combined_encoder, EnsembleHead(heads, is_encoder_shared)


def _has_equal_parameters(first: Encoder, second: Encoder) -> bool:
    return all(torch.equal(*pair) for pair in zip(first.parameters(), second.parameters(), strict=True))


def _resolve_decode_settings(config: BundleConfig, lm_directory: Path | None) -> DecodeSettings:
    """Return the settings for decoding with the language model in `lm_directory`, or without one.

    `decode.lm` in config.json is ignored, so that a downloaded model cannot make Panurge open an arbitrary path.
    """
    unsupported_reason = config.settings.lm_unsupported_reason
    if lm_directory is None:
        # A model that takes a language model has no beam search without one.
        return config.decode.model_copy(update={"lm": None}) if unsupported_reason else GREEDY
    if unsupported_reason:
        raise InputError(f"The language model {lm_directory} cannot be used, since {unsupported_reason}.")
    lm_config = lm_files.read_lm_config(lm_directory)
    lm_files.check_decoder_installed(" To decode without a language model, pass --no-lm (in Python, lm=False).")
    from panurge_models.steno.lm_decoder import load_ngram_model

    lm_path = str(lm_directory.resolve())
    load_ngram_model(lm_path)  # reports a damaged file now, instead of at the first batch
    return lm_config.fill_unset_weights(DecodeSettings(lm=lm_path, beam_size=lm_config.beam))
