"""The language of each corpus of a job, from the job's keys and from the corpus' layout."""

from collections.abc import Sequence

from panurge.config.schema.data import Data
from panurge.data.types import Corpus
from panurge_models.errors import InputError
from panurge_models.text.languages import parse_language

_LANGUAGE_KEYS_BY_FIELD = {"transcript": "language", "translation": "target_language"}


def resolve_languages(corpus: Corpus, path: str, field: str, stages: Sequence[Data]) -> list[str]:
    """Return the languages of the texts in `field` of the corpus at `path`: none if unknown, and usually one.

    The key on an entry of any of `stages` overrides the layout. The key on `data` must agree with the layout.
    """
    key = _LANGUAGE_KEYS_BY_FIELD[field]
    entry_tags = [tag for data in stages for tag in data.list_entry_languages(path, key)]
    entry_languages = sorted(set(filter(None, map(parse_language, entry_tags))))
    if len(entry_languages) > 1:
        raise InputError(
            f"{path} is given more than one `{key}`: {', '.join(entry_languages)}. Keep one.", key="data.corpus"
        )
    if entry_languages:
        return entry_languages

    layout_languages = corpus.languages.get(field, [])
    job_language = parse_language(getattr(stages[0], key) or "")
    if not job_language:
        return layout_languages
    if layout_languages and layout_languages != [job_language]:
        raise InputError(
            f"data.{key} is {job_language}, but the layout of {path} says {', '.join(layout_languages)}. "
            f"Correct the key or, if the layout is wrong, list the corpus as {{path: {path}, {key}: {job_language}}}.",
            key=f"data.{key}",
        )
    return [job_language]


def reject_mixed_targets(target_languages: dict[str, list[str]]) -> None:
    """Raise `InputError` if the corpora of a mix, given by URI, translate into more than one language."""
    distinct_languages = {language for languages in target_languages.values() for language in languages}
    if len(distinct_languages) > 1:
        listing = "; ".join(
            f"{uri}: {', '.join(languages)}" for uri, languages in target_languages.items() if languages
        )
        raise InputError(
            f"data.corpus has several target languages ({listing}), and a model is not told which one to generate. "
            "Make a job for each.",
            key="data.corpus",
        )
