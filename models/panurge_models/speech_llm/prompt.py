"""The tokens around a speech LLM's speech and answer. They are rendered once from its chat template, and stored."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from jinja2 import TemplateError
from pydantic import BaseModel

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.kinds import Texts
from panurge_models.speech_llm.settings import PROMPT_FILE, SpeechLlmSettings
from panurge_models.text_models.loading import check_causal_lm, get_context_length
from panurge_models.text_models.tokenizer import TextTokenizer

# U+E000 is a private-use character, which no template or instruction is expected to contain.
_SPEECH_PLACEHOLDER = "\ue000speech\ue000"
_ANSWER_PLACEHOLDER = "\ue000answer\ue000"
# Llama's template inserts the current date, which would make a trial depend on the day that it started.
_CURRENT_DATE_CALL = re.compile(r"""strftime_now\((["'])(?P<format>.*?)\1\)""")
_FIXED_DATE = datetime(2024, 7, 26)
_MIN_FREE_POSITIONS = 16


class PromptTemplate(BaseModel):
    """The contents of prompt.json."""

    before: list[int]
    """The tokens before the speech."""
    after: list[int]
    """The tokens between the speech and the answer."""
    answer_starts: str
    """The text that is prepended to the answer: a space, or nothing."""
    end: int
    """The token that ends the answer."""

    @property
    def token_count(self) -> int:
        """The length of the prompt without its speech."""
        return len(self.before) + len(self.after)


def _render_conversation(tokens: TextTokenizer, settings: SpeechLlmSettings) -> str:
    """Return the text of a request and its answer, with placeholders for the speech and the answer."""
    tokenizer = tokens.tokenizer
    instruction = f"{settings.task.title()} this speech." if settings.instruction is None else settings.instruction
    request = f"{_SPEECH_PLACEHOLDER}\n{instruction}".strip()
    if not tokenizer.chat_template:
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        bos = tokenizer.bos_token if adds_bos else ""
        system_line = f"{settings.system_prompt}\n" if settings.system_prompt else ""
        return f"{bos}{system_line}USER: {request}\nASSISTANT: {_ANSWER_PLACEHOLDER}"

    turns = {"system": settings.system_prompt, "user": request, "assistant": _ANSWER_PLACEHOLDER}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        chat_template = _CURRENT_DATE_CALL.sub(
            lambda call: repr(_FIXED_DATE.strftime(call["format"])), tokenizer.get_chat_template()
        )
        return tokenizer.apply_chat_template(messages, chat_template=chat_template, tokenize=False)
    except TemplateError as error:
        message = f"The chat template of {tokens.name} failed to render: {error}."
        if settings.system_prompt is None:
            raise InputError(message, key="model.llm") from error
        raise InputError(f"{message} Try without model.system_prompt.", key="model.system_prompt") from error


def _build_template(tokens: TextTokenizer, settings: SpeechLlmSettings) -> PromptTemplate:
    conversation = _render_conversation(tokens, settings)
    text_before, _, remainder = conversation.partition(_SPEECH_PLACEHOLDER)
    if conversation.count(_SPEECH_PLACEHOLDER) != 1 or remainder.count(_ANSWER_PLACEHOLDER) != 1:
        raise InputError(
            f"The chat template of {tokens.name} does not render one user message followed by one answer. "
            "Set model.llm to another model.",
            key="model.llm",
        )
    if (settings.system_prompt or "").strip() not in conversation:
        raise InputError(
            f"The chat template of {tokens.name} ignores model.system_prompt. Remove that key.",
            key="model.system_prompt",
        )
    text_between, text_after = remainder.split(_ANSWER_PLACEHOLDER)
    # A trailing space is tokenized with the first word of the answer.
    texts = [text_before, text_between.rstrip(" "), text_after]
    tokens_before, tokens_between, tokens_after = tokens.tokenizer(texts, add_special_tokens=False)["input_ids"]
    end_token = next((token for token in tokens_after if token in tokens.special_ids), tokens.tokenizer.eos_token_id)
    if end_token is None:
        raise InputError(
            f"{tokens.name} has no end-of-turn or EOS token, so its generation could never stop. "
            "Set model.llm to another model.",
            key="model.llm",
        )
    answer_prefix = " " if text_between.endswith(" ") else ""
    return PromptTemplate(before=tokens_before, after=tokens_between, answer_starts=answer_prefix, end=end_token)


class Prompt:
    """The vocabulary of a speech LLM: the LLM's tokenizer, and the prompt template.

    Attributes:
        max_part_length: The number of positions available to the speech, and again to the answer.
    """

    def __init__(self, settings: SpeechLlmSettings, files: Mapping[str, bytes]) -> None:
        self.settings = settings
        self.tokens = TextTokenizer(Path(settings.llm))
        self.template = PromptTemplate.model_validate_json(files[PROMPT_FILE])
        context_length = get_context_length(self.tokens.config)
        free_positions = context_length - self.template.token_count
        if free_positions < _MIN_FREE_POSITIONS:
            raise InputError(
                f"The prompt has {self.template.token_count} tokens, which leaves no room for speech in the "
                f"{context_length} positions of {self.tokens.name}. Shorten model.instruction or model.system_prompt.",
                key="model.instruction",
            )
        self.max_part_length = free_positions // 2

    @classmethod
    def learn(
        cls, settings: SpeechLlmSettings, texts: Sequence[Texts], encoder: EncoderSpec, encoder_directory: Path
    ) -> dict[str, bytes]:
        """Validate the LLM, and return prompt.json. It does not depend on `texts`."""
        llm_directory = Path(settings.llm)
        check_causal_lm(llm_directory, takes_speech=True)
        template = _build_template(TextTokenizer(llm_directory), settings)
        return {PROMPT_FILE: template.model_dump_json().encode()}

    def encode_answer(self, texts: Texts) -> list[int]:
        """Return the target tokens for `texts`. They include the end token, so that the LLM learns to stop."""
        reference = getattr(texts, self.settings.purpose.reference)
        return [*self.tokens.encode(self.template.answer_starts + reference), self.template.end]

    def why_unusable(self, texts: Texts, frames: int, frames_per_second: float) -> str | None:
        answer = self.encode_answer(texts)
        speech_length = math.ceil(frames / self.settings.projector.stack_frames)
        if max(speech_length, len(answer)) > self.max_part_length:
            return "too long for the LLM's context"
        return self.tokens.find_unusable_reason(answer[:-1])
