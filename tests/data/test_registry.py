import shutil
from typing import get_args

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from panurge.config.schema.data import Layout
from panurge.data.registry import READERS, format_layout, is_corpus, read_corpus
from panurge.data.shards.writer import SplitWriter
from panurge.storage import open_store
from panurge.storage.local import DirectoryStore
from panurge_models.errors import InputError
from tests.support import layouts
from tests.support.layouts import WRITERS, upload_directory, write_file
from tests.support.trials import LocalJob


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return {writer: (directory := tmp_path_factory.mktemp("download"), *writer(directory)) for writer in WRITERS}


def is_similar_audio(actual, expected):
    """Compare waveforms, allowing for a lossy codec."""
    size = min(len(actual), len(expected))
    return abs(len(actual) - len(expected)) <= 2 and np.corrcoef(actual[:size], expected[:size])[0, 1] > 0.95


def assert_corpus_matches(corpus, samples, store):
    assert not corpus.problems
    assert list(corpus.splits) == ["train", "dev", "test"]
    remaining = list(samples)
    for split, utterances in corpus.splits.items():
        prepared = SplitWriter(utterances).run(store)
        for row, (_, *texts) in enumerate(prepared.rows):
            candidates = [
                index
                for index, sample in enumerate(remaining)
                if sample.split in (split, None) and [sample.transcript, sample.translation] == texts
            ]
            remaining.pop(
                next(
                    index
                    for index in candidates
                    if is_similar_audio(prepared.read_waveform(row), remaining[index].audio)
                )
            )
    assert not remaining


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
@pytest.mark.slow
def test_a_download_gives_each_utterance_its_own_audio_texts_and_split(corpora, writer, tmp_path):
    _, root, samples = corpora[writer]
    corpus = read_corpus(root)
    assert corpus.layout == WRITERS[writer]
    assert_corpus_matches(corpus, samples, DirectoryStore(tmp_path))


@pytest.mark.parametrize(
    ("writer", "expected"),
    [
        (layouts.write_covost_corpus, ("fr", "en")),
        (layouts.write_granary_corpus, ("fr", "en")),
        (layouts.write_fairseq_manifest_corpus, ("fr", "en")),
        (layouts.write_common_voice_corpus, ("fr", None)),
        (layouts.write_mls_corpus, ("fr", None)),
        (layouts.write_fleurs_corpus, ("fr", None)),
        (layouts.write_voxpopuli_corpus, ("fr", None)),
        (layouts.write_african_accented_french_corpus, ("fr", None)),
        (layouts.write_librispeech_corpus, ("en", None)),
        (layouts.write_xlsx_corpus, (None, None)),
    ],
)
def test_a_layout_declares_its_languages(corpora, writer, expected):
    corpus = read_corpus(corpora[writer][1])
    assert (corpus.get_language("transcript"), corpus.get_language("translation")) == expected


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
@pytest.mark.slow
def test_on_s3_it_is_the_same_corpus(corpora, writer, s3):
    directory, root, samples = corpora[writer]
    upload_directory(directory, open_store(f"{s3}/raw"))
    local = read_corpus(root)
    remote = read_corpus(f"{s3}/raw{str(root).removeprefix(str(directory))}")
    assert_corpus_matches(remote, samples, open_store(s3))
    for split, utterances in local.splits.items():
        assert SplitWriter(remote.splits[split]).compute_fingerprint(map) == SplitWriter(
            utterances
        ).compute_fingerprint(map)


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_only_lists_that_are_skipped_are_reported_as_unread(corpora, writer):
    common_voice_lists = {"validated.tsv", "invalidated.tsv", "train.tsv", "dev.tsv", "test.tsv"}
    expected = {
        layouts.write_common_voice_corpus: {"validated.tsv", "invalidated.tsv"},
        layouts.write_covost_corpus: common_voice_lists - {"validated.tsv"},
        layouts.write_split_covost_corpus: common_voice_lists,
        layouts.write_parquet_corpus: {"9_hours-00000-of-00001.parquet"},
        layouts.write_kaldi_corpus: {"train_sp"},
        layouts.write_librispeech_corpus: {"test-other"},
        layouts.write_elan_corpus: {f"{corpora[writer][1].name}: the tiers ref@A"},
    }
    actual = {
        entry.partition(" (")[0].rpartition("/")[2]
        for entry in list(map(str, read_corpus(corpora[writer][1]).unread_lists))
    }
    assert actual == expected.get(writer, set())


def test_every_layout_can_be_named(corpora):
    assert set(get_args(Layout)) == READERS.keys()
    for writer, layout in WRITERS.items():
        if layout in READERS:
            assert read_corpus(corpora[writer][1], layout=layout).splits == read_corpus(corpora[writer][1]).splits


def test_every_reader_has_a_test_corpus():
    assert READERS.keys() - WRITERS.values() == {"mtedx", "table"}, "those two have their own tests"


@pytest.mark.slow
def test_one_job_trains_on_a_mix_of_four_layouts_and_a_fifth_is_prepared_alone(corpora, tmp_path, s3):
    mix = [
        str(corpora[writer][1])
        for writer in (layouts.write_covost_corpus, layouts.write_lhotse_corpus, layouts.write_fairseq_corpus)
    ]
    upload_directory(corpora[layouts.write_fairseq_manifest_corpus][0], open_store(s3))
    job = LocalJob(tmp_path, [*mix, f"{s3}/manifests"], {"train.effective_batch": 4})
    job.run()
    assert job.read_report().succeeded
    assert job.read_record().data["training_utterances"] == 16
    before = {key: (job.store.root / key).stat().st_mtime_ns for key in job.store.list_keys("inputs")}
    job.make_plan(f"data.corpus={[*mix, f'{s3}/manifests', str(corpora[layouts.write_lhotse_cuts_corpus][1])]}")
    assert all((job.store.root / key).stat().st_mtime_ns == time for key, time in before.items())
    assert len({key.split("/")[1] for key in set(job.store.list_keys("inputs")) - before.keys()}) == 1


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
@pytest.mark.slow
def test_a_damaged_list_gives_problems_or_a_message_and_never_a_traceback(corpora, writer, data):
    directory, root, _ = corpora[writer]
    lists = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.suffix[1:] not in ["wav", "flac", "mp3", "opus", "ogg", "zip"]
    ]
    path = data.draw(st.sampled_from(lists))
    original = path.read_bytes()
    is_compressed = path.suffix == ".gz" and data.draw(st.booleans())
    content = layouts.gzip.decompress(original) if is_compressed else original
    position = data.draw(st.integers(0, len(content)))
    deleted_count = data.draw(st.sampled_from([0, 1, 7, 10**6]))
    inserted = data.draw(
        st.sampled_from([b"", b"\n", b"\t", b'"', b"\0", b"\xe9", b"\\", b"[]", b" |", b"-", b"../", b"1e999"])
    )
    changed = content[:position] + inserted + content[position + deleted_count :]
    path.write_bytes(layouts.gzip.compress(changed) if is_compressed else changed)
    try:
        corpus = read_corpus(root)
        for utterances in corpus.splits.values():
            assert (
                len(SplitWriter(utterances).missing_rows)
                <= len({utterance.id for utterance in utterances})
                == len(utterances)
            )
        assert all(problem.location.startswith(str(directory)) for problem in corpus.problems)
    except InputError as error:
        assert str(directory) in str(error)
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize(
    "command",
    [
        "touch RAN |",
        "flac -c -d $(touch RAN) |",
        "cat a.wav; touch RAN |",
        "sox a.wav -t wav - speed 0.9 |",
        "sox a.wav -t wav - | sox -t wav - -t wav - vol 2 |",
        "ffmpeg -ss 3 -i a.wav -f wav - |",
    ],
)
def test_a_command_is_never_run_nor_taken_for_its_file(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "train/wav.scp", [f"a {command}", "b ffmpeg -i b.mp3 -f wav -ar 16000 -ab 16 -ac 1 - |"])
    write_file(tmp_path / "train/text", ["a un", "b deux"])
    corpus = read_corpus(tmp_path)
    assert [str(problem).partition(", which")[0] for problem in corpus.problems] == [
        f"{tmp_path}/train/wav.scp:1: its audio is a command"
    ]
    assert [utterance.audio[-6:] for utterance in corpus.splits["train"]] == ["/b.mp3"]
    assert not list(tmp_path.rglob("RAN"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": [{"type": "command", "channels": [0], "source": "touch RAN"}]}, "never run"),
        ({"sources": [{"type": "url", "channels": [0], "source": "https://example.invalid/a.wav"}]}, "never fetched"),
        ({"transforms": [{"name": "Speed"}]}, "changed by Speed"),
    ],
)
def test_a_lhotse_recording_that_is_no_plain_file_is_named(tmp_path, change, message):
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]} | change
    deleted_count = {
        "start": 0,
        "recording": recording,
        "supervisions": [{"id": "s", "start": 0, "duration": 1, "text": "un"}],
    }
    write_file(tmp_path / "cuts_train.jsonl", [deleted_count])
    assert message in str(*read_corpus(tmp_path).problems)


def test_features_instead_of_audio_are_rejected(tmp_path):
    (tmp_path / "fbank80.zip").write_bytes(b"PK..\x93NUMPY....")
    write_file(tmp_path / "train_st.tsv", ["id\taudio\tn_frames\ttgt_text", "a\tfbank80.zip:4:10\t3\tone"])
    with pytest.raises(InputError, match=r"train_st.tsv:2: .* holds features"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("writer", "language_path"), [(layouts.write_fleurs_corpus, "data/fr_fr"), (layouts.write_parquet_corpus, "fr_fr")]
)
def test_two_languages_are_rejected_as_ambiguous(tmp_path, writer, language_path):
    writer(tmp_path)
    shutil.copytree(tmp_path / language_path, (tmp_path / language_path).with_name("de_de"))
    with pytest.raises(InputError, match=r"holds .*de_de, .*fr_fr. Name one"):
        read_corpus(tmp_path)
    assert len(read_corpus(tmp_path / language_path).splits["train"]) == 4


def test_two_test_sets_are_a_problem_of_the_test_split_only(tmp_path):
    layouts.write_kaldi_corpus(tmp_path)
    shutil.copytree((tmp_path / "data/test").rename(tmp_path / "data/test_clean"), tmp_path / "data/test_other")
    corpus = read_corpus(tmp_path)
    assert not corpus.get_problems("train")
    assert "test_clean, test_other" in str(*corpus.get_problems("test"))
    assert list(read_corpus(tmp_path / "data/test_other").splits) == ["test"]


def test_text_for_a_language_model_is_no_corpus(tmp_path, corpora):
    write_file(tmp_path / "AA/wiki.jsonl", [{"id": "1", "text": "Un texte.", "url": "x"}])
    write_file(tmp_path / "books.txt", ["Un fichier, audio ou non."])
    assert not is_corpus(tmp_path)
    assert is_corpus(corpora[layouts.write_mls_corpus][1])


def test_parquet_files_of_two_languages_in_one_directory_are_not_merged(tmp_path):
    layouts.write_parquet_corpus(tmp_path)
    shutil.copy(next(tmp_path.glob("*/train-*")), tmp_path / "fr_fr/de-train.parquet")
    with pytest.raises(InputError, match=r"holds de-train.parquet, "):
        read_corpus(tmp_path / "fr_fr")


def test_a_transcript_without_its_recording_is_reported_as_missing(tmp_path):
    layouts.write_mediaspeech_corpus(tmp_path)
    (tmp_path / "FR/dev1.flac").unlink()
    write_file(tmp_path / "FR/README.txt", ["Ten hours."])
    assert sum(len(SplitWriter(utterances).missing_rows) for utterances in read_corpus(tmp_path).splits.values()) == 1


def test_subtitled_recordings_are_a_corpus_only_if_their_layout_is_named(corpora):
    _, root, _ = corpora[layouts.write_srt_corpus]
    assert not is_corpus(root)
    assert is_corpus(root, "srt")


def test_a_displayed_layout_starts_with_a_name_that_selects_it(tmp_path):
    write_file(tmp_path / "train.csv", ["audio,text", "a.wav,un"])
    corpus = read_corpus(tmp_path)
    assert read_corpus(tmp_path, layout=format_layout(corpus.layout).split()[0]) == corpus
