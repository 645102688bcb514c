"""`panurge lm tune`: runs the acoustic model once over the dev sets, searches the weights, and saves the best."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from panurge.cluster.grid import open_grid_evaluator
from panurge.config.schema.data import Layout
from panurge.data.registry import check_column_mappings, read_corpus
from panurge.data.types import Corpus
from panurge.evaluation.evaluate import select_reference_language
from panurge.lm.tune import NO_RESCORING, DevEvaluator, LmWeights, RescoringWeights, search_rescoring, search_weights
from panurge.planning.data_preparation import prepare_scored_split
from panurge.planning.model_sources import resolve_text_model
from panurge.reports.console import progress
from panurge.reports.formatting import format_columns, format_number
from panurge.storage.filesystem import get_basename
from panurge.storage.local import write_atomically
from panurge_models.errors import InputError
from panurge_models.inference.model import PulledModel
from panurge_models.pretrained.hub import PinnedModel
from panurge_models.pretrained.references import PartReference
from panurge_models.steno import lm_files
from panurge_models.steno.head import Steno
from panurge_models.steno.lattice import Lattice
from panurge_models.text_models.loading import check_causal_lm

_TABLE_ROW_COUNT = 5
_DEFAULT_N_BEST = 16


class _TableRow(NamedTuple):
    settings: Sequence[object]
    error_rates: list[float]


def tune_lm(
    model: PulledModel,
    corpus_uris: Sequence[str | Path],
    first: int | None = None,
    column_names: Mapping[str, str] | None = None,
    llm: str | None = None,
    n_best: int | None = None,
    language: str | None = None,
    layout: Layout | None = None,
) -> str:
    """Write the best weights to the lm_config.json of the model's language model, and return a report of the search.

    Args:
        corpus_uris: The corpora whose dev splits are scored.
        first: Use only this many utterances of each dev split.
        llm: The causal LLM whose rescoring is tuned too. Defaults to the language model's own, if it has one.
        n_best: The number of hypotheses that the LLM rescores.
    """
    if not isinstance(model.head, Steno) or not model.settings.lm:
        raise InputError(f"{model.directory} has no language model. Name one with --lm.")
    lm_directory = Path(model.settings.lm)
    config = lm_files.read_lm_config(lm_directory)
    config_path = lm_directory / lm_files.CONFIG_FILE
    # Files in the Hub cache are symlinks to blobs that other revisions share.
    if config_path.is_symlink() or not os.access(lm_directory, os.W_OK):
        raise InputError(f"{lm_directory} is a download, or is not writable. Copy it, and name the copy with --lm.")
    rescoring_llm = _find_llm(lm_directory, llm)
    if n_best and not rescoring_llm:
        raise InputError("--n-best has no effect without an LLM to rescore with. Add --llm.")
    if n_best and n_best > config.beam:
        raise InputError(f"--n-best {n_best} exceeds the beam size {config.beam}. Raise `beam` in {config_path}.")

    corpora = [read_corpus(uri, model.config.segmentation, column_names, layout) for uri in corpus_uris]
    check_column_mappings(*corpora)
    for corpus in corpora:
        _check_dev_is_held_out(corpus, config, lm_directory)
    evaluator = _build_evaluator(model, model.head, corpora, first, language)

    progress.print("Searching the weights")
    with open_grid_evaluator(evaluator) as evaluate_points:
        ranking = search_weights(evaluate_points, LmWeights(config.alpha, config.beta, config.unknown_penalty))
    best_weights, _ = ranking[0]
    config = config.model_copy(update=best_weights._asdict())
    _write_config(config_path, config)
    rows = [_TableRow(*entry) for entry in ranking[:_TABLE_ROW_COUNT]]
    rows.append(_TableRow(["greedy", None, None], evaluator.score_decoder(Lattice.find_best_path)))
    sections = [
        _format_table(LmWeights._fields, rows, corpora),
        f"Wrote the best of {len(ranking)} settings, at beam size {model.settings.beam_size}, to {config_path}",
    ]

    if rescoring_llm:
        from panurge_models.steno.rescoring import Rescorer

        llm_name = rescoring_llm.pin.name
        n_best_setting = {"n_best": n_best or config.n_best or _DEFAULT_N_BEST}
        progress.print(f"Rescoring each utterance's {n_best_setting['n_best']} best hypotheses with {llm_name}")
        settings = model.settings.model_copy(update=best_weights._asdict() | n_best_setting)
        rescorer = Rescorer(rescoring_llm.directory, model.device)
        rescoring_ranking = search_rescoring(replace(evaluator, settings=settings), rescorer)
        best_rescoring, _ = rescoring_ranking[0]
        _write_config(config_path, config.model_copy(update=best_rescoring._asdict() | n_best_setting))
        lm_files.write_llm(lm_directory, rescoring_llm.pin, rescoring_llm.directory)
        rows = [
            _TableRow(weights, error_rates)
            for rank, (weights, error_rates) in enumerate(rescoring_ranking)
            if rank < _TABLE_ROW_COUNT or weights == NO_RESCORING
        ]
        sections.append(_format_table(RescoringWeights._fields, rows, corpora))
        if best_rescoring.llm_weight:
            sections.append(f"Decoding now rescores with {llm_name}.")
        else:
            sections.append(f"{llm_name} does not lower the dev WER, so llm_weight is 0.")
    return "\n\n".join(sections)


def _check_dev_is_held_out(corpus: Corpus, config: lm_files.LmConfig, lm_directory: Path) -> None:
    if "dev" not in corpus.splits:
        return
    # None means that the language model does not record what it held out.
    if config.is_held_out(utterance.transcript for utterance in corpus.splits["dev"]) is False:
        raise InputError(
            f"{lm_directory} was not cleaned of the dev split of {corpus.uri}, so tuning would overweight it. "
            f"Build it again with --held-out {corpus.uri}."
        )


def _build_evaluator(
    model: PulledModel, head: Steno, corpora: list[Corpus], first: int | None, language: str | None
) -> DevEvaluator:
    """Run `model` on the dev split of each of `corpora`, and keep the lattices."""
    languages = [select_reference_language(model, corpus, "dev", first, language) for corpus in corpora]
    splits = [prepare_scored_split(corpus, "dev", first, "transcript") for corpus in corpora]
    progress.print(f"Running the model on {sum(len(split.rows) for split in splits)} dev utterances")
    return DevEvaluator(
        lattices=[
            model.map_states(split.samples.tolist(), split.read_waveform, head.compute_lattices) for split in splits
        ],
        references=[split.list_texts("transcript") for split in splits],
        unit_texts=head.units.texts,
        settings=model.settings,
        languages=languages,
    )


def _format_table(setting_names: Sequence[str], rows: list[_TableRow], corpora: list[Corpus]) -> str:
    header = [*setting_names, "mean dev WER", *(f"{get_basename(corpus.uri)} WER" for corpus in corpora)]
    cells = []
    for row in rows:
        error_rates = [statistics.fmean(row.error_rates), *row.error_rates]
        cells.append([*row.settings, *(format_number(error_rate, 2) for error_rate in error_rates)])
    return format_columns(header, cells)


def _find_llm(lm_directory: Path, name: str | None) -> PinnedModel | None:
    """Return the LLM called `name`, or else the one that `lm_directory` already refers to."""
    current_pin = lm_files.read_llm_reference(lm_directory)
    if not name:
        return PinnedModel(current_pin, lm_files.resolve_llm_directory(lm_directory)) if current_pin else None
    path = Path(name).expanduser()
    is_local = path.is_dir() or name.startswith((".", "/", "~"))
    llm = resolve_text_model(PartReference("--llm", str(path.resolve()) if is_local else name, None))
    copy_directory = lm_directory / lm_files.LLM_DIRECTORY
    if is_local and copy_directory.exists() and llm.pin != current_pin:
        raise InputError(f"Cannot copy {name} to {copy_directory}, which exists. Remove it and {lm_files.LLM_FILE}.")
    check_causal_lm(llm.directory)
    return PinnedModel(llm.pin, llm.directory)


def _write_config(path: Path, config: lm_files.LmConfig) -> None:
    with write_atomically(path) as file:
        file.write(config.to_bytes())
