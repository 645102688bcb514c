"""Restores text that Moses' tokenizer has split and escaped, as ESPnet's translation recipes do."""

import re
from collections.abc import Sequence

_ESCAPE = re.compile(r"&apos;|&quot;|&#91;|&#93;|&#124;| @-@ ")
_FRENCH_ELISION = re.compile(r"\w&apos; \w")
_ENGLISH_CONTRACTION = re.compile(r" &apos;\w")


def detokenize_texts(texts: Sequence[str], language: str | None) -> Sequence[str]:
    """Return `texts` detokenised if they are Moses output, and otherwise unchanged.

    `language` is given only for ESPnet's `text.CASE.LANGUAGE` files, where spaces before punctuation are evidence
    enough. Any other file must have escapes, and its apostrophes select the rules.
    """
    joined = "\n".join(texts)
    spaced_count = joined.count(" .") + joined.count(" ,")
    has_spaced_punctuation = 2 * spaced_count > joined.count(".") + joined.count(",")
    if not (_ESCAPE.search(joined) or (language and has_spaced_punctuation)):
        return texts
    from sacremoses import MosesDetokenizer

    # Recipes pass the tokenizer their own language codes, or none, so trust the text over `language`.
    elision_count = len(_FRENCH_ELISION.findall(joined))
    contraction_count = len(_ENGLISH_CONTRACTION.findall(joined))
    if contraction_count > elision_count:
        language = "en"
    elif elision_count and language not in ("it", "ga"):
        language = "fr"
    # sacremoses 0.2.0 raises TypeError on some Czech hyphens.
    detokenizer = MosesDetokenizer("en" if language in (None, "cs") else language)
    return [detokenizer.detokenize(text.split()) for text in texts]
