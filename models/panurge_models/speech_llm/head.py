"""The speech LLM head: a projector that maps the encoder's states into the prompt of a causal LLM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.kinds import Texts
from panurge_models.masking import Seeds
from panurge_models.ops.packed_batch import make_valid_frame_mask, to_device
from panurge_models.settings import DecodeSettings
from panurge_models.speech_llm.prompt import Prompt
from panurge_models.speech_llm.settings import ProjectorSettings, SpeechLlmSettings
from panurge_models.text_models.loading import CAUSAL_LM, load_model
from panurge_models.text_models.stepper import TextModelStepper
from panurge_models.text_models.tuning import compute_summed_loss, tuned
from panurge_models.writing.beam_search import Stepper
from panurge_models.writing.frames import FrameStack
from panurge_models.writing.head import WritingHead


class Projector(FrameStack):
    """Stacks the encoder's frames, and maps them to `embedding_width` with a two-layer MLP."""

    def __init__(self, settings: ProjectorSettings, encoder: EncoderSpec, embedding_width: int) -> None:
        super().__init__(encoder, settings.stack_frames)
        self.hidden = nn.Linear(self.stacked_width, settings.width)
        self.out = nn.Linear(settings.width, embedding_width)

    def forward(self, states: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the speech embeddings, (batch, positions, embedding width), and their lengths."""
        stacked, lengths = self.stacked(states, frames)
        return self.out(F.relu(self.hidden(stacked))), lengths


def _remove_non_text_towers(llm: Any) -> None:
    """Remove the other towers of a multimodal `llm`, which would take memory and never get a gradient."""
    decoder = llm.get_decoder()
    children = dict(llm.base_model.named_children())
    is_multimodal = llm.config.get_text_config() is not llm.config
    if is_multimodal and decoder in children.values():
        for name, child in children.items():
            if child is not decoder:
                setattr(llm.base_model, name, nn.Identity())


class SpeechLlm(WritingHead):
    """A projector and the causal LLM of `settings.llm`, which generates its answer after the prompt."""

    def __init__(self, settings: SpeechLlmSettings, encoder: EncoderSpec, prompt: Prompt) -> None:
        super().__init__()
        self.prompt = prompt
        self.end = prompt.template.end
        self.frames_per_second = encoder.frames_per_second
        self.most_tokens = prompt.max_part_length
        self.most_frames = prompt.max_part_length * settings.projector.stack_frames
        llm = load_model(Path(settings.llm), CAUSAL_LM)
        _remove_non_text_towers(llm)
        self.suppressed_tokens = prompt.tokens.list_suppressed_tokens(self.end, len(llm.get_output_embeddings().weight))
        self.projector = Projector(settings.projector, encoder, llm.get_input_embeddings().weight.shape[1])
        self.text_model = tuned(llm, settings)

    def embed_prompts(self, states: Tensor, frames: Tensor, answers: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Embed each utterance's prompt, followed by its tokens in `answers`.

        Returns:
            The embeddings, (batch, positions, width), padded on the right, and the length of each prompt.
        """
        speech, speech_lengths = self.projector(states, frames)
        template = self.prompt.template
        # The end token is a placeholder for each position of the speech.
        rows = [
            torch.tensor([*template.before, *[self.end] * speech_length, *template.after, *answer])
            for speech_length, answer in zip(speech_lengths.tolist(), answers, strict=True)
        ]
        tokens = to_device(pad_sequence(rows, batch_first=True), speech.device)
        text = self.text_model.get_input_embeddings()(tokens)
        speech_start = len(template.before)
        padding = (speech_start, text.shape[1] - speech_start - speech.shape[1])
        is_speech = F.pad(make_valid_frame_mask(speech_lengths, speech), padding)[..., None]
        embeddings = torch.where(is_speech, F.pad(speech, (0, 0, *padding)), text)
        return embeddings, speech_lengths + template.token_count

    def forward(
        self, states: Tensor, frames: Tensor, texts: Sequence[Texts], label_smoothing: float, seeds: Seeds
    ) -> tuple[Tensor, int]:
        answers = [self.prompt.encode_answer(text) for text in texts]
        embeddings, prompt_lengths = self.embed_prompts(states, frames, [answer[:-1] for answer in answers])
        targets = list(zip((prompt_lengths - 1).tolist(), answers, strict=True))
        # Padding on the right needs no attention mask: a causal model never attends to it.
        inputs = {"inputs_embeds": embeddings}
        output_layer = self.text_model.get_output_embeddings()
        return compute_summed_loss(self.text_model, output_layer, inputs, embeddings.shape[1], targets, label_smoothing)

    def texts(self, tokens: list[int]) -> list[str]:
        return self.prompt.tokens.texts(tokens)

    @contextmanager
    def stepping(self, states: Tensor, frames: Tensor, settings: DecodeSettings) -> Iterator[Stepper]:
        prompts, lengths = self.embed_prompts(states, frames, [[]] * len(states))
        yield _LlmStepper(self.text_model, self.suppressed_tokens, prompts, lengths)


class _LlmStepper(TextModelStepper):
    """Moves the padding of `prompts` to the left, so that all answers start at the same step.

    Each row keeps its own position ids, so its output does not depend on that padding.
    """

    def __init__(self, llm: Any, suppressed_tokens: list[int], prompts: Tensor, lengths: Tensor) -> None:
        super().__init__(llm, suppressed_tokens, prompts.device)
        max_length = prompts.shape[1]
        padding_lengths = max_length - lengths[:, None]
        positions = to_device(torch.arange(max_length) - padding_lengths, prompts.device)
        self.attention_mask = (positions >= 0).long()
        self.positions = positions.clamp(min=0)
        self.prompts = prompts.gather(1, self.positions[..., None].expand_as(prompts))

    def prepare_inputs(self, last_tokens: Tensor | None) -> dict[str, Any]:
        if last_tokens is None:
            embeddings = self.prompts
        else:
            embeddings = self.model.get_input_embeddings()(last_tokens[:, None])
            self.attention_mask = F.pad(self.attention_mask, (0, 1), value=1)
            self.positions = self.positions[:, -1:] + 1
        return {
            "inputs_embeds": embeddings,
            "attention_mask": self.attention_mask,
            "position_ids": self.positions,
            "logits_to_keep": 1,
        }

    def select_rows(self, rows: Tensor) -> None:
        self.attention_mask = self.attention_mask[rows]
        self.positions = self.positions[rows]
