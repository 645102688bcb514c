"""Selects the tokenizer and the normalizer with which a set is scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from panurge_models.settings import TRANSLATION
from panurge_models.text.languages import FRENCH
from panurge_models.text.normalization import (
    FRENCH_NORMALIZER,
    NEUTRAL_NORMALIZER,
    Normalizer,
    find_language_dependent_text,
    get_normalizer_by_version,
)
from panurge_models.text.unspaced_scripts import UNSPACED_CHARACTER, count_words

DEFAULT_TOKENIZER = "13a"
_HAN_CHARACTER = regex.compile(r"\p{Han}")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")
# Japanese has more kana than this allows, and sacreBLEU's `zh` does not split kana.
_MIN_CHINESE_HAN_FRACTION = 0.9
# sacreBLEU's own choice for Japanese needs MeCab. `char` is its tokenizer for any language without spaces.
_TOKENIZERS = dict.fromkeys(("zh", "yue"), "zh") | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo", "dz"), "char")


@dataclass(frozen=True)
class TextRules:
    """Trial and protocol ids include only the rules that differ from these defaults."""

    tokenizer: str = DEFAULT_TOKENIZER
    """sacreBLEU's name for the tokenizer of BLEU."""
    normalizer: Normalizer = FRENCH_NORMALIZER
    """The normalizer of error rates."""
    is_language_independent: bool = False
    """Whether `normalizer` is not the French one, but gives the same references."""

    def describe_normalization(self) -> str:
        """Return the fields for the signature of an error rate."""
        fields = f"normalisation:{self.normalizer.version}"
        if self.is_language_independent:
            fields += f"|same-as:{FRENCH_NORMALIZER.version}"
        return fields

    def describe_change(self) -> str | None:
        """Return the text that an id must include, or None if these rules treat the references as the defaults do."""
        if self.tokenizer != DEFAULT_TOKENIZER:
            return f"tok:{self.tokenizer}"
        is_default = self.normalizer == FRENCH_NORMALIZER or self.is_language_independent
        return None if is_default else self.describe_normalization()


def select_text_rules(metrics: Sequence[str], references: Sequence[str], language: str | None) -> TextRules:
    """Return the rules of `metrics` for `references` in `language`, which is None if it is unknown."""
    tokenizer = DEFAULT_TOKENIZER
    if "bleu" in metrics:
        tokenizer = _TOKENIZERS.get(language or "") or _detect_tokenizer(references)
    if language == FRENCH or set(metrics) <= set(TRANSLATION.metrics):
        return TextRules(tokenizer)
    is_independent = find_language_dependent_text(references, "cased") is None
    if language is None and is_independent:
        return TextRules(tokenizer)
    return TextRules(tokenizer, NEUTRAL_NORMALIZER, is_independent)


def parse_text_rules(signature: str) -> TextRules:
    """Return the rules that a stored score was computed with."""
    fields = dict(field.partition(":")[::2] for field in signature.split("|"))
    normalizer = get_normalizer_by_version(fields.get("normalisation", FRENCH_NORMALIZER.version))
    return TextRules(fields.get("tok", DEFAULT_TOKENIZER), normalizer, "same-as" in fields)


def simplify_signature(signature: str) -> str:
    """Return `signature` in a form that is equal for two scores of one set if they can be compared."""
    return regex.sub(r"\|(version|jiwer):[^|]*|[^:|]+\|same-as:", "", signature)


def _detect_tokenizer(references: Sequence[str]) -> str:
    """Return `zh` or `char` if most words of `references` are in a script without spaces."""
    text = " ".join(references)
    unspaced_characters = UNSPACED_CHARACTER.findall(text)
    if not unspaced_characters:
        return DEFAULT_TOKENIZER
    unspaced_word_count = sum(map(count_words, unspaced_characters))
    spaced_word_count = len(_WORD.findall(UNSPACED_CHARACTER.sub(" ", text)))
    if unspaced_word_count <= spaced_word_count:
        return DEFAULT_TOKENIZER
    han_count = len(_HAN_CHARACTER.findall(text))
    return "zh" if han_count >= _MIN_CHINESE_HAN_FRACTION * len(unspaced_characters) else "char"
