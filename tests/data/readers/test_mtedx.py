import numpy as np
import pytest

from panurge.data.registry import read_corpus
from panurge.data.shards.writer import SplitWriter
from panurge.storage.local import DirectoryStore
from panurge_models.errors import InputError
from tests.support.corpora import write_mtedx_corpus


@pytest.mark.parametrize(
    "layout",
    [{}, {"splits": ("train", "dev", "tst-COMMON"), "pair": "en-de", "audio_format": "wav"}],
    ids=["mtedx", "mustc"],
)
def test_each_segment_has_its_own_audio_and_texts(tmp_path, layout):
    samples_by_split = write_mtedx_corpus(tmp_path, **layout)
    corpus = read_corpus(tmp_path)
    assert list(corpus.splits) == ["train", "dev", "test"]
    assert not corpus.problems
    for utterances, expected in zip(corpus.splits.values(), samples_by_split.values(), strict=True):
        split = SplitWriter(utterances).run(DirectoryStore(tmp_path / "store"))
        assert [(row.transcript, row.translation) for row in split.rows] == [sample[1:] for sample in expected]
        for row, (audio, _, _) in enumerate(expected):
            np.testing.assert_allclose(split.read_waveform(row), audio, atol=1e-4)
    assert corpus.splits["train"][0].speaker == "007"


@pytest.mark.parametrize(("change", "lines"), [(lambda text: text.split("\n", 1)[1], 5), (lambda text: "\n" + text, 7)])
def test_texts_misaligned_with_their_segments_are_rejected(tmp_path, change, lines):
    write_mtedx_corpus(tmp_path)
    path = tmp_path / "fr-en/data/train/txt/train.fr"
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=rf"train.fr has {lines} lines but train.yaml lists 6 segments"):
        read_corpus(tmp_path)


def test_files_saved_on_windows_read_the_same(tmp_path):
    write_mtedx_corpus(tmp_path)
    clean = read_corpus(tmp_path / "fr-en")
    for path in tmp_path.glob("fr-en/data/*/txt/*"):
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert read_corpus(tmp_path / "fr-en") == clean


@pytest.mark.parametrize("languages", [("que", "spa"), ("spa",)])
def test_iwslt_variant_is_read_without_data_directory_or_audio_extensions(tmp_path, languages):
    expected = write_mtedx_corpus(tmp_path, splits=("train", "valid", "tst2024"), pair="que-spa", audio_format="wav")
    root = (tmp_path / "que-spa/data").rename(tmp_path / "que_spa_clean")
    for path in root.glob("*/txt/*"):
        path.write_text(path.read_text().replace("talk.wav", "talk"))
        if path.suffix[1:] not in ("yaml", *languages):
            path.unlink()
    corpus = read_corpus(tmp_path)
    assert corpus.layout == "mtedx"
    assert not corpus.problems
    assert not corpus.unread_lists
    for utterances, samples in zip(corpus.splits.values(), expected.values(), strict=True):
        texts = [(transcript * ("que" in languages), translation) for _, transcript, translation in samples]
        assert [(utterance.transcript, utterance.translation) for utterance in utterances] == texts
        assert not SplitWriter(utterances).missing_rows


def test_a_further_test_directory_is_reported_as_unread(tmp_path):
    write_mtedx_corpus(tmp_path, splits=("train", "valid", "test", "test2024"))
    (entry,) = list(map(str, read_corpus(tmp_path).unread_lists))
    assert entry == f"{tmp_path}/fr-en/data/test2024 (the test split is read from fr-en/data/test/txt/test.yaml)"


def test_two_language_pairs_are_rejected_as_ambiguous(tmp_path):
    write_mtedx_corpus(tmp_path)
    write_mtedx_corpus(tmp_path, pair="fr-es")
    with pytest.raises(InputError, match="holds fr-en, fr-es"):
        read_corpus(tmp_path)


def test_other_tools_lists_beside_it_change_nothing(tmp_path):
    write_mtedx_corpus(tmp_path)
    (tmp_path / "train_st.tsv").write_text("id\taudio\tn_frames\ttgt_text\n")
    assert read_corpus(tmp_path).splits == read_corpus(tmp_path / "fr-en").splits
