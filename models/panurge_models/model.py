"""`SpeechModel`, an encoder followed by a head, and `Head`, the interface that each model kind implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from panurge_models.encoders.base import NO_MASKS, Encoder
from panurge_models.encoders.loading import needs_padded_batches
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import KINDS, Texts
from panurge_models.masking import Masks, Seeds
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.pretrained.weight_files import select_by_prefix
from panurge_models.settings import DecodeSettings, ModelSettings
from panurge_models.words import Word, join_words

# A head's second argument: a `SequenceLayout` if it `takes_packed_states`, or else a host tensor of lengths.
type Frames = Any
IGNORED_TARGET = -100


class StaticLoss(NamedTuple):
    """A head's loss in a form that a CUDA graph can replay: it reads lengths only from device tensors."""

    frame_stride: int
    """The factor by which the head downsamples the frames before any operator that is not row-wise."""
    tokenize: Callable[[Sequence[Texts]], PackedBatch]
    """Returns (tokens, 2) on the host: inputs and targets. A target of IGNORED_TARGET adds nothing to the loss."""
    compute: Callable[[PackedBatch, PackedBatch, float], Tensor]
    """Maps states, tokens and the label smoothing to the summed loss."""


class Head(nn.Module, ABC):
    """The part of a model that maps encoder states to a loss or to words.

    It is constructed as `Head(settings, encoder_spec, vocabulary)`. `states` has shape (batch, frames, chosen layers,
    width), with arbitrary values in its padding, or (frames, chosen layers, width) if `takes_packed_states` is true.
    A pretrained text model must be held as `self.text_model`, so that checkpoints omit its frozen tensors.
    """

    takes_packed_states = False
    # Whether any part of the head pads a batch to the longest utterance, and so needs batches of similar lengths.
    pads_batches = True

    def convert_states(self, states: PackedBatch) -> tuple[Tensor, Frames]:
        """Return the first two arguments of `forward` and `words`."""
        return (states.values, states.layout) if self.takes_packed_states else states.to_padded()

    def get_static_loss(self, layout: SequenceLayout) -> StaticLoss | None:
        """Return the replayable loss for batches with the device and kernels of `layout`, or None if there is none."""
        return None

    @abstractmethod
    def forward(
        self, states: Tensor, frames: Frames, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        """Return the loss summed over the batch, and its denominator, such as the token count.

        `texts` and `seeds` have one entry for each utterance. The training loop divides by the sum of the
        denominators of all micro-batches in an update.
        """

    @abstractmethod
    def words(self, states: Tensor, frames: Frames, settings: DecodeSettings) -> list[list[Word]]:
        """Decode each utterance to words, with timestamps relative to the start of that utterance."""

    def decode(self, states: Tensor, frames: Frames, passes: Sequence[DecodeSettings]) -> list[list[str]]:
        """Return each utterance's hypotheses, one for each of the decoding settings in `passes`."""
        words_by_pass = [self.words(states, frames, settings) for settings in passes]
        return [[join_words(words) for words in utterance] for utterance in zip(*words_by_pass, strict=True)]

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the state dict without the frozen tensors of the text model."""
        trainable_names = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        tensors = self.state_dict(keep_vars=True).items()
        return {name: tensor for name, tensor in tensors if name in trainable_names or not is_text_model_tensor(name)}

    def load_checkpoint_tensors(self, weights: Mapping[str, Tensor]) -> None:
        """Load `weights`. Raise ValueError unless they have exactly the names of `get_checkpoint_tensors`."""
        if mismatched_names := self.get_checkpoint_tensors().keys() ^ weights.keys():
            raise ValueError(f"The weights do not match the model: {min(mismatched_names)} is missing or unexpected.")
        self.load_state_dict(weights, strict=False)

    def initialize_from_same_kind(self, weights: Mapping[str, Tensor]) -> None:
        """Load the `weights` of a trained head whose settings differ from this one's only in `ADJUSTABLE_KEYS`."""
        # Text model tensors that were frozen in the trained head are not in `weights`, and keep their current values.
        tensors = self.get_checkpoint_tensors().items()
        text_model_tensors = {name: tensor for name, tensor in tensors if is_text_model_tensor(name)}
        self.load_checkpoint_tensors({**text_model_tensors, **weights})

    def initialize_from_other_kind(self, weights: Mapping[str, Tensor]) -> None:
        """Load the usable `weights` of a trained head of another kind, which `get_inherited_settings` accepted."""

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A fully frozen text model stays in eval mode."""
        super().train(mode)
        text_model = getattr(self, TEXT_MODEL_ROLE, None)
        if text_model is not None and not any(parameter.requires_grad for parameter in text_model.parameters()):
            text_model.eval()
        return self


def is_text_model_tensor(name: str) -> bool:
    return name.removeprefix("head.").startswith(f"{TEXT_MODEL_ROLE}.")


def build_head(settings: ModelSettings, encoder: EncoderSpec, vocabulary_files: Mapping[str, bytes]) -> Head:
    """Build an untrained head. If `settings` name a text model, they must come from `with_part_directories`."""
    kind = KINDS[settings.kind]
    vocabulary = resolve_name(kind.vocabulary)(settings, vocabulary_files)
    return resolve_name(kind.head)(settings, encoder, vocabulary)


class SpeechModel(nn.Module):
    """An encoder and a head. If `encoder` is None, the inputs are precomputed states of the encoder `spec`."""

    def __init__(self, spec: EncoderSpec, encoder: Encoder | None, head: Head) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = encoder
        self.head = head

    @property
    def pads_batches(self) -> bool:
        """Whether the head or the encoder, even one that is not loaded, needs batches of similar lengths."""
        return self.head.pads_batches or needs_padded_batches(self.spec)

    def encode(self, inputs: PackedBatch, masks: Masks = NO_MASKS) -> PackedBatch:
        """Return the encoder states of `inputs`. `masks` apply to its features, or else to precomputed states."""
        if self.encoder is None:
            return inputs.with_values(masks.apply(inputs, self.spec.frames_per_second))
        return self.encoder(inputs, masks)

    def forward(
        self, inputs: PackedBatch, texts: Sequence[Texts], masks: Masks, label_smoothing: float
    ) -> tuple[Tensor, int]:
        """Return the summed loss and its denominator, as `Head.forward` does."""
        states, frames = self.head.convert_states(self.encode(inputs, masks))
        return self.head(states, frames, texts, label_smoothing, masks.seeds)

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds, under the prefixes `encoder.` and `head.`."""
        encoder_tensors = {} if self.encoder is None else self.encoder.get_checkpoint_tensors()
        return {
            **{f"encoder.{name}": tensor for name, tensor in encoder_tensors.items()},
            **{f"head.{name}": tensor for name, tensor in self.head.get_checkpoint_tensors().items()},
        }


def select_head_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the head's tensors in the checkpoint `weights`, without their `head.` prefix."""
    return select_by_prefix(weights, "head.")


def select_encoder_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the encoder's tensors in the checkpoint `weights`, with their `encoder.` prefix."""
    return {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
