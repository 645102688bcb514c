"""The steps of a labelling job: validate, transcribe, filter, punctuate, write. Each step reuses stored results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

from panurge.cluster.threads import map_in_threads
from panurge.config.error_locations import annotate_error_location, open_writable_store
from panurge.config.label_loading import LoadedLabelJob
from panurge.data.executors import MapFunction, batch_by_weight
from panurge.data.registry import check_column_mappings, read_corpus
from panurge.data.shards.audio_loading import MISSING_AUDIO_MESSAGE
from panurge.data.types import Corpus, Utterance, reject_held_out_problems
from panurge.data.validation import check_bad_row_fraction, make_unreadable_problem, reject_unreadable_rows
from panurge.labelling.corpus_writer import (
    DROPPED_KEY,
    RECORD_KEY,
    LabelRecord,
    OutcomeTotals,
    check_no_source_removed,
    check_output_ownership,
    write_corpus,
)
from panurge.labelling.filtering import LabelledClip, Outcome, filter_clip
from panurge.labelling.model_loading import LabellingModel, pin_labelling_model
from panurge.labelling.punctuation import LlmAnswer, PunctuationRestorer, extract_restored_text, is_unpunctuated
from panurge.labelling.sources import Source, identify_sources, list_recordings
from panurge.labelling.teachers import find_teacher_language
from panurge.labelling.transcription import TeacherTranscriber, TranscriptionResult
from panurge.lm.decontamination import HeldOutIndex
from panurge.planning.data_preparation import require_texts, with_progress_logging
from panurge.reports.console import progress
from panurge.reports.formatting import format_bytes, format_columns, strip_control_characters
from panurge.results.records import read_record
from panurge.storage import open_store
from panurge.storage.base import OUTAGE_TIMEOUT_SECONDS, Store, StoreError
from panurge.storage.filesystem import FileStamps, get_basename, read_stamps
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from panurge_models.records import Record
from panurge_models.text.languages import parse_language
from panurge_models.text.normalization import require_language

_RECORDINGS_PER_TASK = 32
_UTTERANCES_PER_TASK = 256
_BYTES_PER_TASK = 2e7
_TEXTS_PER_TASK = 64
_READ_THREAD_COUNT = 16
_MAX_LISTED_UNREADABLE = 5
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Executors:
    files: MapFunction
    """Runs the tasks that hash, decode and encode audio."""
    models: MapFunction
    """Runs the model tasks. Each process keeps its function loaded, and has its own GPU if there are GPUs."""


@dataclass
class _FilteredSources:
    clips: list[LabelledClip] = field(default_factory=list)
    silent_sample_count: int = 0
    """The number of samples that belong to no clip."""
    decoding_errors: list[str] = field(default_factory=list)


class LabellingPipeline:
    """A labelling job. The constructor validates it without reading audio or loading weights."""

    def __init__(self, loaded: LoadedLabelJob) -> None:
        self.job = loaded.job
        self.settings = loaded.job.label
        self.store = open_store(open_writable_store(loaded).uri, OUTAGE_TIMEOUT_SECONDS)
        with annotate_error_location(loaded, "label.output"):
            self.output = self._open_output()

        with annotate_error_location(loaded, "label.held_out"):
            self.held_out_corpora = [self._read_held_out_corpus(uri) for uri in self.settings.held_out]
        with annotate_error_location(loaded, "label.corpus", "label.recordings"):
            self.corpus = self._read_input_corpus(self.settings.corpus) if self.settings.corpus else None
            self.utterances = self.corpus.splits["train"] if self.corpus else self._list_recordings()
        corpora = [*self.held_out_corpora, self.corpus] if self.corpus else self.held_out_corpora
        # Without any corpus, an empty one makes every key of label.columns count as unused.
        empty_corpus = Corpus("", "", columns=self.settings.columns.mapping)
        check_column_mappings(*(corpora or [empty_corpus]), key_prefix="label.columns.")
        self.held_out_utterances = [utterance for corpus in corpora for utterance in _list_dev_and_test(corpus)]

        with annotate_error_location(loaded, "label.teachers"):
            teachers = [pin_labelling_model(name) for name in self.settings.teachers or ()]
            language = self.settings.language or self._find_declared_language(teachers)
            self.settings = self.settings.model_copy(update={"language": language})
            self.transcriber = TeacherTranscriber(
                self.store, teachers, language, self.settings.min_seconds, self.settings.max_seconds
            )
            self.transcriber.check_teachers()
        known_texts = (utterance.transcript for utterance in (*self.held_out_utterances, *self.utterances))
        require_language(language, known_texts, "spoken", "the speech", "label.language")

        self.restorer: PunctuationRestorer | None = None
        if self.settings.punctuation:
            with annotate_error_location(loaded, "label.punctuation"):
                self.restorer = PunctuationRestorer(self.store, pin_labelling_model(self.settings.punctuation))
                self.restorer.check_chat_template()

    @property
    def models(self) -> list[LabellingModel]:
        teachers = list(self.transcriber.teachers)
        return [*teachers, self.restorer.llm] if self.restorer else teachers

    @cached_property
    def file_stamps(self) -> FileStamps:
        return read_stamps(utterance.audio for utterance in self.utterances)

    def format_summary(self) -> str:
        input_bytes = sum(stamp.size_bytes for stamp in self.file_stamps.values() if stamp)
        unit = "utterances" if self.corpus else "recordings"
        models = ", ".join(f"{model.display_name} ({model.revision[:8]})" for model in self.models)
        return (
            f"To label: {len(self.utterances)} {unit}, {format_bytes(input_bytes)}\n"
            f"Held out: {len(self.held_out_utterances)} utterances of dev and test\n"
            f"Output: {self.output.uri}\n"
            f"Models: {models}"
        )

    def run(self, executors: Executors) -> LabelRecord:
        """Label every source, write the corpus, and return its record."""
        hashing_executor = with_progress_logging(executors.files, "Reading the files")
        sources, missing = identify_sources(self.utterances, self.file_stamps, hashing_executor)
        check_no_source_removed(self.output, sources)

        filtered = self._transcribe_and_filter(sources, executors)
        if self.restorer:
            self._restore_punctuation(self.restorer, filtered.clips, executors.models)

        problems = list(self.corpus.get_problems("train")) if self.corpus else []
        problems += [make_unreadable_problem(utterance, MISSING_AUDIO_MESSAGE, "train") for utterance in missing]
        record = LabelRecord(
            name=self.job.name,
            output=self.output.uri,
            settings=self.settings.model_dump(),
            models={model.display_name: model.revision for model in self.models},
            outcomes=_sum_outcomes(filtered),
            restored=sum(clip.is_restored for clip in filtered.clips),
            copies=len(self.utterances) - len(sources) - len(missing),
            unreadable=[*map(str, problems), *filtered.decoding_errors],
        )
        writing_executor = with_progress_logging(executors.files, "Writing the clips")
        write_corpus(self.output, record, filtered.clips, self._describe_corpus(record), writing_executor)
        return record

    def _open_output(self) -> Store:
        if f"{self.store.uri}/".startswith(f"{self.job.output}/"):
            raise InputError(f"label.output {self.job.output} contains the store. Set it to a separate directory.")
        # The checks use the default retry timeout, so that a wrong URI fails quickly.
        output = open_store(self.job.output)
        check_output_ownership(output, self.job.name)
        output.check_writable()
        return open_store(self.job.output, OUTAGE_TIMEOUT_SECONDS)

    def _read_held_out_corpus(self, uri: str) -> Corpus:
        corpus = read_corpus(uri, columns=self.settings.columns.mapping, layout=self.settings.held_out_layout)
        reject_held_out_problems(corpus)
        if not any(utterance.transcript for utterance in _list_dev_and_test(corpus)):
            raise InputError(f"{uri} has no dev or test transcripts to hold out.")
        return corpus

    def _read_input_corpus(self, uri: str) -> Corpus:
        corpus = read_corpus(uri, columns=self.settings.columns.mapping, layout=self.settings.layout)
        reject_held_out_problems(corpus)
        if not corpus.splits.get("train"):
            reject_unreadable_rows(corpus, "train", ())
        check_bad_row_fraction(corpus, ())
        if not self.settings.teachers:
            require_texts(corpus, "train", "transcript")
        return corpus

    def _list_recordings(self) -> list[Utterance]:
        uris = self.settings.recordings or ()
        return [recording for uri in uris for recording in list_recordings(uri, self.job.output)]

    def _find_declared_language(self, teachers: Sequence[LabellingModel]) -> str | None:
        """Return the language that the corpus' layout declares, or else the one that `teachers` agree on."""
        if self.corpus and (language := self.corpus.get_language("transcript")):
            return language
        languages = set(map(find_teacher_language, teachers)) - {None}
        return languages.pop() if len(languages) == 1 else None

    def _find_held_out_source_keys(self, sources: list[Source]) -> set[str]:
        """Return the keys of the `sources` that contain the audio of a dev or test utterance."""
        file_stamps = read_stamps(utterance.audio for utterance in self.held_out_utterances)
        held_out_sources = identify_sources(self.held_out_utterances, file_stamps, map_in_threads).sources
        if self.corpus:
            # The splits of a corpus may share files, so only the same span counts.
            return {source.key for source in sources} & {source.key for source in held_out_sources}
        file_digests = {source.file_digest for source in held_out_sources}
        return {source.key for source in sources if source.file_digest in file_digests}

    def _transcribe_and_filter(self, sources: list[Source], executors: Executors) -> _FilteredSources:
        held_out_keys = self._find_held_out_source_keys(sources)
        held_out_sources = [source for source in sources if source.key in held_out_keys]
        other_sources = [source for source in sources if source.key not in held_out_keys]
        # Held-out audio is only measured, for the totals.
        results = self._transcribe(replace(self.transcriber, teachers=()), held_out_sources, executors)
        results |= self._transcribe(self.transcriber, other_sources, executors)

        held_out_texts = (utterance.transcript for utterance in self.held_out_utterances)
        held_out_index = HeldOutIndex(held_out_texts, parse_language(self.settings.language or ""))
        filtered = _FilteredSources()
        for source in sources:
            result = results[source.key]
            if result.flaw:
                filtered.decoding_errors.append(str(make_unreadable_problem(source.utterance, result.flaw, "train")))
            filtered.silent_sample_count += result.samples - sum(clip.samples for clip in result.clips)
            for clip in result.clips:
                if source.key in held_out_keys:
                    filtered.clips.append(LabelledClip(source, clip, "", Outcome.HELD_OUT_OVERLAP))
                else:
                    filtered.clips.append(filter_clip(source, clip, self.settings, held_out_index))
        return filtered

    def _transcribe(
        self, transcriber: TeacherTranscriber, sources: list[Source], executors: Executors
    ) -> dict[str, TranscriptionResult]:
        """Run `transcriber` on the `sources` that have no stored result, and return all results by source key."""
        stored_keys = set(self.store.list_keys(transcriber.prefix))
        new_sources = [source for source in sources if transcriber.get_key(source) not in stored_keys]
        if new_sources and transcriber.teachers:
            progress.print(f"Transcribing {len(new_sources)} of {len(sources)}")
        executor = executors.models if transcriber.teachers else executors.files
        tasks = list(batch_by_weight(new_sources, self._compute_task_fraction))
        list(with_progress_logging(executor, "Processing the audio")(transcriber, tasks))
        results = _read_records(self.store, map(transcriber.get_key, sources), TranscriptionResult)
        return {source.key: result for source, result in zip(sources, results, strict=True)}

    def _compute_task_fraction(self, source: Source) -> float:
        """Return the fraction of a transcription task that `source` fills."""
        if self.corpus:
            return 1 / _UTTERANCES_PER_TASK
        stamp = self.file_stamps[source.utterance.audio]
        size_bytes = stamp.size_bytes if stamp else 0
        return 1 / _RECORDINGS_PER_TASK + size_bytes / _BYTES_PER_TASK

    def _restore_punctuation(
        self, restorer: PunctuationRestorer, clips: Sequence[LabelledClip], executor: MapFunction
    ) -> None:
        """Update the text, or else the outcome, of every kept clip that has no punctuation."""
        unpunctuated = [clip for clip in clips if clip.outcome is Outcome.KEPT and is_unpunctuated(clip.text)]
        texts = list(dict.fromkeys(clip.text for clip in unpunctuated))
        stored_keys = set(self.store.list_keys(restorer.prefix))
        new_texts = [text for text in texts if restorer.get_key(text) not in stored_keys]
        if new_texts:
            progress.print(f"Restoring capitals and punctuation in {len(new_texts)} of {len(texts)} texts")
            tasks = list(batch_by_weight(new_texts, lambda _: 1 / _TEXTS_PER_TASK))
            list(with_progress_logging(executor, "Restoring")(restorer, tasks))

        answers = dict(zip(texts, _read_records(self.store, map(restorer.get_key, texts), LlmAnswer), strict=True))
        for clip in unpunctuated:
            if restored_text := extract_restored_text(clip.text, answers[clip.text].answer):
                clip.text = restored_text
                clip.is_restored = True
            elif not self.settings.keep_unrestored:
                clip.outcome = Outcome.NOT_RESTORED

    def _describe_corpus(self, record: LabelRecord) -> str:
        """Return the text of about.txt, which reports and model cards repeat."""
        steps = []
        if teachers := self.transcriber.teachers:
            steps.append(f"transcribed by {' and '.join(teacher.display_name for teacher in teachers)}")
        if self.restorer and record.restored:
            steps.append(f"punctuated by {self.restorer.llm.display_name}")
        description = f"{self.job.name} is model-labelled: {', '.join(steps) or 'filtered by a model'}."
        if self.corpus and not teachers:
            description += f" Its words are those of {get_basename(self.corpus.uri)}. {self.corpus.about}"
        return description.strip()


def _list_dev_and_test(corpus: Corpus) -> list[Utterance]:
    return [*corpus.splits.get("dev", ()), *corpus.splits.get("test", ())]


def _read_records[RecordT: Record](store: Store, keys: Iterable[str], record_type: type[RecordT]) -> list[RecordT]:
    def read_required_record(key: str) -> RecordT:
        record = read_record(store, key, record_type)
        if record is None:
            raise StoreError(f"{store.uri}/{key} was removed while the job ran. Run the job again.")
        return record

    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        return list(pool.map(read_required_record, keys))


def _sum_outcomes(filtered: _FilteredSources) -> dict[str, OutcomeTotals]:
    """Return the totals of each outcome: the kept clips first, then the others by decreasing duration."""
    totals: dict[str, OutcomeTotals] = defaultdict(OutcomeTotals)
    totals[Outcome.KEPT.value] = OutcomeTotals()
    totals[Outcome.SILENCE.value] = OutcomeTotals(hours=filtered.silent_sample_count / SAMPLE_RATE / _SECONDS_PER_HOUR)
    for labelled in filtered.clips:
        total = totals[labelled.outcome.value]
        total.clips += 1
        total.hours += labelled.clip.samples / SAMPLE_RATE / _SECONDS_PER_HOUR
    return dict(sorted(totals.items(), key=lambda item: (item[0] != Outcome.KEPT, -item[1].hours)))


def format_label_record(record: LabelRecord) -> str:
    """Format `record` for the terminal: a table of outcomes, the unreadable inputs, and the output's URI."""
    total_hours = sum(totals.hours for totals in record.outcomes.values()) or 1
    rows = []
    for outcome, totals in record.outcomes.items():
        label = outcome if outcome == Outcome.KEPT else f"dropped: {outcome}"
        rows.append([label, totals.clips or None, f"{totals.hours:.3f}", f"{totals.hours / total_hours:.1%}"])
    lines = [format_columns(["outcome", "clips", "hours", "% of hours"], rows), ""]
    if record.restored:
        lines.append(f"Texts punctuated by the LLM: {record.restored}")
    if record.copies:
        lines.append(f"Duplicate inputs skipped: {record.copies}")
    if record.unreadable:
        lines.append(f"Unreadable inputs: {len(record.unreadable)} (all are listed in {RECORD_KEY})")
        lines.extend(map(strip_control_characters, record.unreadable[:_MAX_LISTED_UNREADABLE]))
    if record.kept_clip_count:
        lines.append(f"The model-labelled corpus is {record.output}")
    else:
        lines.append(f"No clip was kept. {record.output}/{DROPPED_KEY} gives the reasons.")
    return "\n".join(lines)
