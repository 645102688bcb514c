"""The tokenizer of a pretrained text model."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from panurge_models.errors import InputError
from panurge_models.text.typography import build_fallback_table
from panurge_models.text_models.loading import get_model_name, get_special_token_ids, load_config, load_processor

_MAX_SUGGESTED_LANGUAGES = 5


class TextTokenizer:
    """Wraps the transformers tokenizer in `directory`, so that ordinary text never encodes to control tokens.

    Attributes:
        name: The model's Hub id or path, for messages.
        config: The model's transformers config.
        tokenizer: The wrapped tokenizer.
        special_ids: The ids of its special tokens, including the unknown token.
    """

    def __init__(self, directory: Path) -> None:
        self.name = get_model_name(directory)
        self.config = load_config(directory)
        self.tokenizer: Any = load_processor(directory, "AutoTokenizer")
        self.special_ids = get_special_token_ids(self.tokenizer)

    @property
    def is_multilingual(self) -> bool:
        """Whether the decoder takes a language token, as those of mBART, NLLB and M2M-100 do."""
        return hasattr(self.tokenizer, "set_tgt_lang_special_tokens")

    @cached_property
    def _target_fallback_table(self) -> dict[int, str]:
        # Built lazily, because M2M-100 cannot encode a target before its language is set.
        return build_fallback_table(lambda mark: self._has_special_token(self._tokenize(text_target=mark)))

    @cached_property
    def _source_fallback_table(self) -> dict[int, str]:
        return build_fallback_table(lambda mark: self._has_special_token(self._tokenize(text=mark)))

    def _has_special_token(self, tokens: list[int]) -> bool:
        return not self.special_ids.isdisjoint(tokens)

    def _tokenize(self, **text: str) -> list[int]:
        # A text that spells a special token, such as `</s>`, stays text wherever the vocabulary allows.
        return self.tokenizer(**text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def encode(self, text: str) -> list[int]:
        """Return the target tokens of `text`, with ASCII in place of the typographic marks that they lack."""
        return self._tokenize(text_target=text.translate(self._target_fallback_table))

    def normalize_source_texts(self, texts: Sequence[str]) -> list[str]:
        """Replace the typographic marks in `texts` that an encoder-decoder's source vocabulary lacks."""
        return [text.translate(self._source_fallback_table) for text in texts]

    def find_unusable_reason(self, tokens: list[int]) -> str | None:
        """Return the reason that the target `tokens` cannot be trained on, if there is one."""
        return "with a character that the text model's vocabulary lacks" if self._has_special_token(tokens) else None

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def texts(self, tokens: list[int]) -> list[str]:
        """Return the text that each of `tokens` adds. It may be empty, since a token can be one byte of a character."""
        text = self.decode(tokens)
        prefix_lengths = [len(self.decode(tokens[:count])) for count in range(1, len(tokens))]
        # A prefix that ends inside a character can decode to more characters than a longer one.
        boundaries = [*itertools.accumulate([0, *prefix_lengths], max), len(text)]
        return [text[start:end] for start, end in itertools.pairwise(boundaries)][: len(tokens)]

    def list_suppressed_tokens(self, end_token: int, output_size: int) -> list[int]:
        """Return the outputs that a model with `output_size` logits must never generate.

        They are the special tokens except `end_token`, and the padding of its output layer.
        """
        # Some Marian models have a separate target vocabulary.
        vocabulary_size = len(getattr(self.tokenizer, "target_encoder", self.tokenizer))
        special_ids = [token for token in self.special_ids - {end_token} if token < output_size]
        return [*special_ids, *range(vocabulary_size, output_size)]

    def set_language(self, side: Literal["src_lang", "tgt_lang"], language: str) -> None:
        """Set the source or target `language` of a multilingual tokenizer, as one of its own codes."""
        candidates = getattr(self.tokenizer, "lang_code_to_id", None)
        if not candidates:
            candidates = self.tokenizer.convert_ids_to_tokens(sorted(self.special_ids))
        codes = [code for code in candidates if code[0].isalpha()]
        if language not in codes:
            similar_codes = [code for code in codes if code[:2] == language[:2].lower()] or codes
            suggestions = ", ".join(similar_codes[:_MAX_SUGGESTED_LANGUAGES])
            raise InputError(f"{self.name} has no language {language}. It has codes such as {suggestions}.")
        setattr(self.tokenizer, side, language)

    def check_language_prefix(self) -> None:
        """Raise InputError if the tokenizer puts the language token after the text, as NLLB's legacy mode does."""
        if getattr(self.tokenizer, "legacy_behaviour", False):
            raise InputError(
                f"The tokenizer of {self.name} puts the language token after the text, where it cannot guide the "
                "decoder. Set legacy_behaviour to false in its tokenizer_config.json."
            )

    def get_target_delimiters(self) -> tuple[list[int], int]:
        """Return the tokens that start a sentence for an encoder-decoder's decoder, and the token that ends it."""
        empty_target = self.tokenizer(text_target="")["input_ids"]
        end_token = self.tokenizer.eos_token_id
        prefix = empty_target[: empty_target.index(end_token)] if end_token in empty_target else empty_target
        if self.config.model_type == "mbart":
            # mBART starts with its target's last token: the language for mBART-25, and the end token for mBART-50.
            start_token = empty_target[-1]
        else:
            start_token = getattr(self.config, "decoder_start_token_id", None)
            if start_token is None:
                start_token = self.tokenizer.pad_token_id
        return [start_token, *prefix], end_token
