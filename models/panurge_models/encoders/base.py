"""`Encoder`, the base class of every encoder, and `StagedEncoder`, the packed form of the built-in ones."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from panurge_models.encoders.fusion import append_fused_states
from panurge_models.encoders.spec import EncoderSpec, Geometry
from panurge_models.errors import InputError
from panurge_models.masking import Masks
from panurge_models.ops.packed_batch import PackedBatch, SequenceLayout
from panurge_models.pretrained.weight_files import select_by_prefix

Mask = Callable[..., Tensor]
# Where the frozen prefix of an encoder that trains may end.
Cut = Literal["convolutions", "lower layers"]
NO_MASKS = Masks([])


class Encoder(nn.Module, ABC):
    """Maps packed waveforms to packed states. An utterance's states do not depend on its batch.

    A family builds its network as `self.model`, under the names that its checkpoints use and with no
    layer above the highest one chosen. Layer-drop is off: workers that drop different layers diverge.
    """

    # The start of one tensor name of the bare encoder. It locates the encoder in a checkpoint of a larger model.
    WEIGHTS_MARKER: ClassVar[str]
    # Whether it pads a batch to the longest utterance, and so needs batches of similar lengths.
    PADS_BATCHES: ClassVar[bool] = True
    # The cuts that `encode_frozen_prefix` supports.
    CUTS: ClassVar[frozenset[Cut]] = frozenset()
    model: Any

    def __init__(self, spec: EncoderSpec, folder: Path) -> None:
        super().__init__()
        self.spec = spec
        self.tuned_layer_count: int | None = None
        self.fused = nn.ModuleList()

    @staticmethod
    @abstractmethod
    def geometry(config: dict[str, Any]) -> Geometry:
        """Return the sizes of the encoder that `config`, the contents of its config.json, describes."""

    def encode(self, waveforms: Tensor, samples: Tensor, mask: Mask) -> Sequence[Tensor]:
        """Return the first layer's input and then each layer's output, as padded (batch, frames, width).

        `waveforms` is padded (batch, time), and `samples` holds the lengths. Pass the features through `mask`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement encode(waveforms, samples, mask).")

    def compute_states(self, inputs: PackedBatch, masks: Masks) -> PackedBatch:
        """Return (frames, chosen layers, width). This default converts to and from the padded `encode`."""
        layout = self.get_frame_layout(inputs)
        outputs = self.encode(*inputs.to_padded(), masks)
        if (frame_count := outputs[-1].shape[1]) != layout.max_length:
            raise InputError(
                f"{self.spec.name} gave {frame_count} frames for {inputs.layout.max_length} samples, "
                f"but its geometry implies {layout.max_length}."
            )
        return PackedBatch(torch.stack([layout.unpad(outputs[layer]) for layer in self.spec.layers], dim=1), layout)

    def encode_frozen_prefix(self, cut: Cut, waveforms: PackedBatch) -> PackedBatch:
        """Return all that the part above `cut` needs. For the lower layers, call `tune_top_layers` first.

        The convolutions give (frames, channels), and the lower layers (frames, layers, width).
        """
        raise NotImplementedError(f"{type(self).__name__} has no cut at its {cut}.")

    def forward(self, inputs: PackedBatch, masks: Masks = NO_MASKS) -> PackedBatch:
        """Map waveforms, or the output of `encode_frozen_prefix`, to (frames, chosen layers, width)."""
        states = self.compute_states(inputs, masks)
        return self.fuse_states(states, inputs, masks) if self.fused else states

    def fuse_states(self, states: PackedBatch, waveforms: PackedBatch, masks: Masks = NO_MASKS) -> PackedBatch:
        """Append the fused encoders' states of `waveforms` to this encoder's `states`."""
        with torch.no_grad():
            fused_states = [encoder(waveforms, masks) for encoder in self.fused]
        return append_fused_states(self.spec, states, fused_states)

    def prefetch_masks(self, masks: Masks, waveforms: SequenceLayout) -> None:
        """Sample, on the host, the `masks` that it will apply to `waveforms`. It may run in another thread."""

    def get_frame_layout(self, waveforms: PackedBatch) -> SequenceLayout:
        return waveforms.layout.with_lengths(self.spec.frames(waveforms.layout.lengths))

    def get_layers(self) -> Sequence[nn.Module]:
        return self.model.layers

    def get_convolutions(self) -> list[nn.Module]:
        """Return the front end, which fine-tuning usually leaves frozen."""
        return []

    def get_zero3_leaf_modules(self) -> list[nn.Module]:
        """Return the modules, other than a `FusedModule`, whose parameters ZeRO-3 must gather together."""
        return list(self.fused)

    def tune_top_layers(self, count: int) -> None:
        """Train only the top `count` layers. The rest runs in eval mode, and saves nothing for a backward pass."""
        self.tuned_layer_count = count
        self.requires_grad_(False)
        for layer in list(self.get_layers())[-count:]:
            layer.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.tuned_layer_count)
        if self.tuned_layer_count:
            for layer in list(self.get_layers())[-self.tuned_layer_count :]:
                layer.train(mode)
        self.fused.eval()
        return self

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds after unfreezing: the tuned layers, or all but fused encoders."""
        tensors = self.state_dict(keep_vars=True).items()
        unfused = {name: tensor for name, tensor in tensors if not name.startswith("fused.")}
        return {name: tensor for name, tensor in unfused.items() if tensor.requires_grad or not self.tuned_layer_count}

    def load_tuned_weights(self, tuned: Mapping[str, Tensor]) -> list[str]:
        """Replace pretrained tensors with `tuned`, named as in a checkpoint. Returns the unexpected names."""
        return self.load_state_dict(select_by_prefix(tuned, "encoder."), strict=False).unexpected_keys

    def load_weights(self, weights: dict[str, Tensor]) -> list[str]:
        """Load the pretrained `weights`. Returns the names of the tensors that they lack."""
        return self.model.load_state_dict(weights, strict=False).missing_keys


class StagedEncoder(Encoder):
    """An encoder on packed frames that can start or stop at each stage: features, embedding, any layer."""

    PADS_BATCHES = False
    CUTS = frozenset({"lower layers"})

    @abstractmethod
    def extract_features(self, waveforms: PackedBatch) -> PackedBatch:
        """Compute (frames, channels): all that precedes masks and dropout."""

    @abstractmethod
    def embed_features(self, features: PackedBatch, masks: Masks) -> PackedBatch:
        """Compute the first layer's input, (frames, width)."""

    def build_layer_context(self, layout: SequenceLayout) -> Any:
        """Return the second argument of every layer, such as an attention plan."""

    def normalize_output(self, hidden: Tensor) -> Tensor:
        """Apply what follows the highest layer that is built."""
        return hidden

    def run_layers(self, inputs: PackedBatch, start: int, stop: int) -> Iterator[Tensor]:
        """Yield the outputs of layers `start` to `stop` - 1, counted from 0."""
        hidden = inputs.values
        context = self.build_layer_context(inputs.layout)
        for layer in list(self.get_layers())[start:stop]:
            hidden = layer(hidden, context)
            yield hidden

    def compute_states(self, inputs: PackedBatch, masks: Masks) -> PackedBatch:
        top = self.spec.layers[-1]
        outputs, layout = self._run_until(top, inputs, masks)
        outputs[top] = self.normalize_output(outputs[top])
        return PackedBatch(_stack_layers(outputs, self.spec.layers), layout)

    def encode_frozen_prefix(self, cut: Cut, waveforms: PackedBatch) -> PackedBatch:
        if cut == "convolutions":
            return self.extract_features(waveforms)
        layers = self._get_prefix_layers()
        outputs, layout = self._run_until(layers[-1], waveforms, NO_MASKS)
        return PackedBatch(_stack_layers(outputs, layers), layout)

    def _get_prefix_layers(self) -> list[int]:
        """Return the frozen layers that the head reads, and the highest frozen one."""
        top_frozen_layer = len(self.get_layers()) - (self.tuned_layer_count or 0)
        return [*(layer for layer in self.spec.layers if layer < top_frozen_layer), top_frozen_layer]

    def _run_until(self, stop: int, inputs: PackedBatch, masks: Masks) -> tuple[dict[int, Tensor], SequenceLayout]:
        """Return the outputs of the chosen layers and of `stop`. The rank of `inputs` tells their stage."""
        if inputs.values.ndim == 3:
            outputs = dict(zip(self._get_prefix_layers(), inputs.values.unbind(1), strict=True))
            layout = inputs.layout
        else:
            features = self.extract_features(inputs) if inputs.values.ndim == 1 else inputs
            embedded = self.embed_features(features, masks)
            outputs = {0: embedded.values}
            layout = embedded.layout
        start = max(outputs)
        if start < stop:
            computed = enumerate(self.run_layers(PackedBatch(outputs[start], layout), start, stop), start + 1)
            outputs |= {layer: output for layer, output in computed if layer == stop or layer in self.spec.layers}
        return outputs, layout


def _stack_layers(outputs: Mapping[int, Tensor], layers: Sequence[int]) -> Tensor:
    if len(layers) == 1:
        return outputs[layers[0]][:, None]
    return torch.stack([outputs[layer] for layer in layers], dim=1)


def get_public_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` without the keys by which it could have transformers fetch and run code."""
    return {key: value for key, value in config.items() if not re.search("^_|implementation|auto_map", key)}
