"""Selects Sténo's units among Gemma's word pieces, whose embeddings initialize the output layer."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors.torch import save
from tokenizers import Tokenizer

from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.pretrained.model_files import list_weight_files
from panurge_models.pretrained.weight_files import read_tensors
from panurge_models.steno.settings import MAX_UNIT_COUNT, StenoSettings
from panurge_models.steno.symbols import INITIAL_ROWS_FILE, SPACE, UNITS_FILE, serialize_units

GEMMA_HUB_ID = "google/embeddinggemma-2"
_TOKENIZER_FILE = "tokenizer.json"
_EMBEDDINGS_PREFIX = "language_model.embed_tokens."
# The bytes that can occur in a multi-byte UTF-8 character.
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(0x80, 0xF5)]


def learn_gemma_units(
    settings: StenoSettings, lines: Sequence[str], encoder: EncoderSpec, encoder_directory: Path
) -> dict[str, bytes]:
    """Return the vocabulary files for the normalized transcripts `lines`: the units, and their embeddings."""
    directory = _resolve_text_model_directory(encoder, encoder_directory)
    embeddings = read_tensors(list_weight_files(directory), _EMBEDDINGS_PREFIX).get("weight")
    if embeddings is None or not (directory / _TOKENIZER_FILE).is_file():
        raise InputError(
            f"model.units is gemma, which needs {_TOKENIZER_FILE} and the text embeddings, but {directory} lacks one "
            "of them. Use the complete checkpoint, or set model.units to characters or sentencepiece.",
            key="model.units",
        )
    embedding_width = embeddings.shape[1]
    if embedding_width != settings.reader.text_width:
        raise InputError(
            f"model.reader.text_width is {settings.reader.text_width}, but must be {embedding_width}, "
            "the width of Gemma's embeddings, when model.units is gemma.",
            key="model.reader.text_width",
        )
    tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
    tokenizer.encode_special_tokens = True  # "<unk>" in a transcript is ordinary text
    piece_ids = _select_pieces(tokenizer, lines, settings.vocabulary)
    symbols = [str(tokenizer.id_to_token(piece_id)) for piece_id in piece_ids]
    return {
        UNITS_FILE: serialize_units(symbols, gemma_ids=piece_ids),
        INITIAL_ROWS_FILE: save({"rows": embeddings[piece_ids].contiguous()}),
    }


def _resolve_text_model_directory(encoder: EncoderSpec, encoder_directory: Path) -> Path:
    """Return the checkpoint that `encoder` is the audio tower of or, for any other encoder, Gemma from the Hub."""
    if "text_config" not in encoder.config:
        return download_snapshot(GEMMA_HUB_ID, None, extra_patterns=[_TOKENIZER_FILE])
    if encoder.hub_id:
        return download_snapshot(encoder.hub_id, encoder.revision, extra_patterns=[_TOKENIZER_FILE])
    return encoder_directory


def _count_pieces(tokenizer: Tokenizer, word_counts: Counter[str]) -> Counter[int]:
    piece_counts: Counter[int] = Counter()
    for word, count in word_counts.items():
        # Gemma's tokenizer adds no leading space.
        for piece_id in tokenizer.encode(f" {word}", add_special_tokens=False).ids:
            piece_counts[piece_id] += count
    return piece_counts


def _select_pieces(tokenizer: Tokenizer, lines: Sequence[str], vocabulary_size: int | None) -> list[int]:
    """Return the ids of the most frequent pieces of `lines`, and of the characters and bytes that can spell any other.

    There are exactly `vocabulary_size` of them, if it is given. They are sorted by decreasing frequency.
    """
    word_counts = Counter(word for line in lines for word in line.split())
    piece_counts = _count_pieces(tokenizer, word_counts)
    id_by_piece = tokenizer.get_vocab(with_added_tokens=False)
    characters = {SPACE}.union(*word_counts)

    def sort_by_frequency(piece_ids: Iterable[int]) -> list[int]:
        return sorted(piece_ids, key=lambda piece_id: (-piece_counts[piece_id], piece_id))

    alphabet = characters.union(string.ascii_letters, string.punctuation, _BYTE_PIECES)
    required_ids = {id_by_piece[piece] for piece in alphabet if piece in id_by_piece}
    optional_ids = sort_by_frequency(piece_counts.keys() - required_ids)
    if vocabulary_size is None:
        return sort_by_frequency([*required_ids, *optional_ids][:MAX_UNIT_COUNT])

    if vocabulary_size < len(required_ids):
        raise InputError(
            f"model.vocabulary is {vocabulary_size}, but the training transcripts need {len(required_ids)} or more.",
            key="model.vocabulary",
        )
    # Any remaining capacity goes to words that a later stage may add. Gemma's lowest ids are its most frequent pieces.
    word_piece_ids = {
        piece_id
        for piece, piece_id in id_by_piece.items()
        if characters.issuperset(piece) and piece.lstrip(SPACE).isalpha()
    }
    unseen_ids = sorted(word_piece_ids - required_ids - piece_counts.keys())
    available_ids = [*required_ids, *optional_ids, *unseen_ids]
    if vocabulary_size > len(available_ids):
        raise InputError(
            f"model.vocabulary is {vocabulary_size}, but the training transcripts allow {len(available_ids)} at most.",
            key="model.vocabulary",
        )
    return sort_by_frequency(available_ids[:vocabulary_size])
