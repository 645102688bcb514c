"""How a trial is scored: its decoding settings, with any language model identified by content, and its test sets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from panurge.data.shards.checksums import compute_files_digest
from panurge.planning.datasets import Dataset
from panurge.storage.hashing import compute_value_digest
from panurge_models.errors import InputError
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.text_models.loading import count_kept_parameters, load_memory_mapped_model

# Hashed into the name of a protocol with a language model. Version 2 keeps confident word boundaries.
_LM_SEARCH_VERSION = "lm-search-2"


@dataclass(frozen=True)
class EvalProtocol:
    """The decoding and the test sets of a configuration.

    Attributes:
        name: A digest of both, under which scores are stored.
        decode: The settings, including those that the language model's config supplies. `lm` is the digest of `files`.
        files: The language model's files, which workers fetch from the store.
        held_out: The digests of the sets that were removed from the language model's training text.
        llm: The LLM that rescores hypotheses, if any.
        llm_parameter_count: The number of its parameters that a worker loads.
    """

    name: str
    decode: DecodeSettings
    files: dict[str, Path] = field(default_factory=dict)
    held_out: list[str] | None = None
    llm: Pretrained | None = None
    llm_parameter_count: int = 0


def make_protocol(
    decode: DecodeSettings, dataset: Dataset, resolve_directory: Callable[[str], Path] = Path
) -> EvalProtocol:
    """Validate `decode` and its language model, and return the protocol that scores the test sets of `dataset`."""
    if not decode.lm:
        return EvalProtocol(_compute_protocol_name(decode, dataset), decode)

    lm_directory = resolve_directory(decode.lm)
    config = lm_files.read_lm_config(lm_directory)
    files = lm_files.list_stored_files(lm_directory)
    _check_held_out(config, dataset)
    lm_files.check_decoder_installed()
    from panurge_models.steno.lm_decoder import load_ngram_model  # it needs the optional decoder

    load_ngram_model(str(lm_directory))  # a damaged model must fail before any trial starts
    completed = config.fill_unset_weights(decode)
    _check_rescoring_keys(decode, completed, has_llm=config.llm_weight is not None)
    completed = completed.model_copy(update={"lm": compute_files_digest(files)})
    protocol = EvalProtocol(_compute_protocol_name(completed, dataset), completed, files, config.held_out)
    if not completed.llm_weight:
        return protocol

    llm = lm_files.read_llm_reference(lm_directory)
    llm_directory = lm_files.resolve_llm_directory(lm_directory)
    load_memory_mapped_model(llm_directory)
    return replace(protocol, llm=llm, llm_parameter_count=count_kept_parameters(llm_directory))


def _compute_protocol_name(decode: DecodeSettings, dataset: Dataset) -> str:
    """Stored scores are found by this name, so the structure that is hashed must not change."""
    fingerprints = {
        name: dataset.splits[name].compute_subset_fingerprint(dataset.scored_rows.get(name))
        for name in dataset.scored_sets
        if name != "dev"
    }
    test_sets = fingerprints["test"] if list(fingerprints) == ["test"] else list(fingerprints.items())
    identity: list[Any] = [decode.model_dump(exclude_defaults=True), test_sets]
    if decode.lm:
        identity.append(_LM_SEARCH_VERSION)
    identity += sorted((name, rules) for name, rules in dataset.changed_rules.items() if name != "dev")
    return compute_value_digest(identity, 8)


def _check_held_out(config: lm_files.LmConfig, dataset: Dataset) -> None:
    for name, scored_set in dataset.scored_sets.items():
        transcripts = (utterance.transcript for utterance in scored_set.corpus.splits[scored_set.split])
        if config.is_held_out(transcripts) is False:  # None means that the config does not record it
            raise InputError(
                f"decode.lm was not cleaned of {name}, so its training text may contain those sentences. "
                f"Build it again with --job, or with --held-out {scored_set.corpus.uri}.",
                key="decode.lm",
            )


def _check_rescoring_keys(given: DecodeSettings, completed: DecodeSettings, has_llm: bool) -> None:
    """Reject a rescoring key of the job that has no effect. `completed` is `given` with the language model's values."""
    for key in lm_files.RESCORING_KEYS:
        if getattr(given, key) is None:
            continue
        job_key = f"decode.{key}"
        if not has_llm and (key != "llm_weight" or given.llm_weight):
            raise InputError(
                f"{job_key} has no effect, since decode.lm has no LLM. See `panurge lm tune --llm`.", key=job_key
            )
        if key != "llm_weight" and not completed.llm_weight:
            raise InputError(
                f"{job_key} has no effect, since the LLM's weight is 0. Set decode.llm_weight.", key=job_key
            )
    if given.n_best and given.n_best > completed.beam_size:
        raise InputError(
            f"decode.n_best is {given.n_best}, more than the beam's {completed.beam_size}. Raise decode.beam_size.",
            key="decode.n_best",
        )
