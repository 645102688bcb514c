"""Selects the normalization of training targets, language models and error rates by language."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from panurge_models.errors import InputError
from panurge_models.text import french, neutral
from panurge_models.text.languages import FRENCH

TextForm = Literal["written", "spoken", "cased"]


@dataclass(frozen=True)
class Normalizer:
    """A versioned set of normalization functions, one for each `TextForm`."""

    version: str
    written: Callable[[str], str]
    spoken: Callable[[str], str]
    cased: Callable[[str], str]

    def normalize(self, text: str, form: TextForm) -> str:
        return getattr(self, form)(text)


FRENCH_NORMALIZER = Normalizer(
    french.VERSION, french.normalize_written, french.normalize_spoken, french.normalize_cased
)
NEUTRAL_NORMALIZER = Normalizer(
    neutral.VERSION, neutral.normalize_written, neutral.normalize_spoken, neutral.normalize_cased
)


def get_normalizer(language: str | None) -> Normalizer:
    return FRENCH_NORMALIZER if language == FRENCH else NEUTRAL_NORMALIZER


def get_normalizer_by_version(version: str) -> Normalizer:
    for normalizer in (FRENCH_NORMALIZER, NEUTRAL_NORMALIZER):
        if normalizer.version == version:
            return normalizer
    raise InputError(f"This version of Panurge has no text normalisation {version[:40]!r}. Upgrade Panurge.")


def find_language_dependent_text(texts: Iterable[str], form: TextForm) -> str | None:
    """Return the first of `texts` whose `form` differs between the French and the neutral normalization."""
    for text in texts:
        if FRENCH_NORMALIZER.normalize(text, form) != NEUTRAL_NORMALIZER.normalize(text, form):
            return text
    return None


def require_language(language: str | None, texts: Iterable[str], form: TextForm, source: str, setting: str) -> None:
    """Raise InputError if `language` is None and the normalized `form` of any of `texts` depends on it.

    The message names `source`, the origin of the texts, and `setting`, the job key or option that gives the language.
    """
    if language is not None:
        return
    text = find_language_dependent_text(texts, form)
    if not text:
        return
    example = find_language_dependent_text(text.split(), form) or text
    french_form = FRENCH_NORMALIZER.normalize(example, form)
    neutral_form = NEUTRAL_NORMALIZER.normalize(example, form)
    raise InputError(
        f'The language of {source} is unknown, and decides how text is normalised: "{example[:200]}" is '
        f'"{french_form[:200]}" in French, and "{neutral_form[:200]}" in any other language. '
        f"Set {setting} to its ISO code, such as fr or en.",
        key=None if setting.startswith("--") else setting,
    )
