import json
import shutil
import threading

import numpy as np
import pytest
import soundfile

from panurge.data.registry import read_corpus
from panurge.data.shards import audio_loading, writer
from panurge.data.shards.dataset import INDEX_FILE, PreparedSplit
from panurge.data.shards.writer import SplitWriter, assign_rows_to_shards
from panurge.data.types import Utterance
from panurge.storage.hashing import compute_file_digest, compute_list_digest, compute_value_digest
from panurge.storage.local import DirectoryStore
from panurge.storage.manifest import MANIFEST_FILE, DamagedDataError
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from tests.support.corpora import write_mtedx_corpus, write_tsv_corpus
from tests.support.media import identify_second, make_scale, truncate_to_half, write_joined_mp3, write_media
from tests.support.trials import LocalJob


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def decoded_readers(monkeypatch):
    """A list that receives the reader of each recording that is decoded."""
    readers = []
    read_pcm = audio_loading.read_pcm

    def record_decoding(reader):
        readers.append(reader)
        return read_pcm(reader)

    monkeypatch.setattr(audio_loading, "read_pcm", record_decoding)
    return readers


def prepare_train_split(directory, store, map_function=map):
    return SplitWriter(read_corpus(directory).splits["train"]).run(store, map_function)


def read_inputs(store):
    return {key: store.read(key) for key in store.list_keys("inputs")}


def make_map_that_stops_at(store, key_suffix):
    """Return a `map` that is interrupted after writing a part of the object whose key ends with `key_suffix`."""

    def map_until_interrupted(function, tasks):
        for task in tasks:
            if task[0].endswith(key_suffix):
                store.write(task[0], b"an object without its record")
                raise KeyboardInterrupt
            yield function(task)

    return map_until_interrupted


@pytest.mark.slow
def test_a_recording_is_decoded_once_for_all_its_segments_and_all_later_jobs(
    tmp_path, store, decoded_readers, monkeypatch
):
    utterances = write_mtedx_corpus(tmp_path / "original", count=300, splits=["train"])["train"]
    split = prepare_train_split(tmp_path / "original", store)
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "another machine"))
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert prepare_train_split(copy, store).fingerprint == split.fingerprint
    assert len(decoded_readers) == 1
    assert len(set(split.shards[:20])) == 3, "rows must be shuffled across shards"
    np.testing.assert_allclose(split.read_waveform(299), utterances[299][0], atol=1e-4)
    stored_bytes = sum(stored.size_bytes for stored in store.list_objects("inputs"))
    assert stored_bytes < 2 * split.samples.sum(), "shards must be compressed, and pieces deleted"


def test_rows_keep_the_shards_that_stored_trials_were_planned_on():
    shards = assign_rows_to_shards(300)
    assert [len(shard) for shard in shards] == [128, 128, 44]
    assert shards[0][:4] == [286, 245, 178, 55]


@pytest.mark.parametrize("row_count", [0, 25_000])
def test_the_streamed_digest_of_rows_equals_that_of_their_list(row_count):
    rows = [("é", None, 1.5)] * row_count
    assert compute_list_digest(rows) == compute_value_digest(rows)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "recording_count"), [("clips", 300), ("talk", 1)])
def test_an_interrupted_preparation_resumes_without_decoding_again(
    tmp_path, store, decoded_readers, layout, recording_count
):
    directory = tmp_path / "corpus"
    if layout == "clips":
        write_tsv_corpus(directory, 300, 1, 1, 1)
    else:
        write_mtedx_corpus(directory, 300, ["train"])
    with pytest.raises(KeyboardInterrupt):
        prepare_train_split(directory, store, make_map_that_stops_at(store, "shards/000001"))
    prepare_train_split(directory, store)
    assert len(decoded_readers) == recording_count

    reference_store = DirectoryStore(tmp_path / "uninterrupted")
    prepare_train_split(directory, reference_store)
    assert read_inputs(store) == read_inputs(reference_store)


def test_a_damaged_shard_is_rejected_and_is_the_only_one_rebuilt(tmp_path, store, decoded_readers):
    directory = write_tsv_corpus(tmp_path / "corpus", 140, 1, 1, 1)
    split = prepare_train_split(directory, store)
    row = int(split.shards.argmax())
    expected = split.read_waveform(row)
    store.write(split.get_shard(1).key, store.read(split.get_shard(0).key))
    with pytest.raises(DamagedDataError, match="Run the job again"):
        split.read_waveform(row)
    np.testing.assert_array_equal(prepare_train_split(directory, store).read_waveform(row), expected)
    assert len(decoded_readers) == 140 + 12


@pytest.mark.parametrize("is_repair", [False, True])
def test_a_split_stays_readable_while_a_run_with_a_stale_listing_prepares_it(corpus, store, monkeypatch, is_repair):
    split = prepare_train_split(corpus, store)
    stale_keys = [key for key in store.list_keys("inputs") if is_repair and not key.endswith(INDEX_FILE)]
    list_keys = store.list_keys
    monkeypatch.setattr(store, "list_keys", lambda prefix: [key for key in list_keys(prefix) if key in stale_keys])
    waveforms = []

    def map_while_reading(function, tasks):
        waveforms.append(PreparedSplit(store, split.fingerprint).read_waveform(0))
        return map(function, tasks)

    prepare_train_split(corpus, store, map_while_reading)
    np.testing.assert_array_equal(waveforms[-1], split.read_waveform(0))


def test_a_preparation_succeeds_if_another_driver_finishes_and_deletes_the_pieces_that_it_listed(
    tmp_path, store, monkeypatch
):
    directory = tmp_path / "corpus"
    utterances = write_mtedx_corpus(directory, splits=["train"])["train"]
    with pytest.raises(KeyboardInterrupt):
        prepare_train_split(directory, store, make_map_that_stops_at(store, "shards/000000"))
    list_keys = store.list_keys

    def list_keys_then_finish_split(prefix):
        keys = list_keys(prefix)
        if any("/pieces/" in key for key in keys):
            prepare_train_split(directory, DirectoryStore(store.root))
        return keys

    monkeypatch.setattr(store, "list_keys", list_keys_then_finish_split)
    np.testing.assert_allclose(prepare_train_split(directory, store).read_waveform(0), utterances[0][0], atol=1e-4)


def test_a_repair_that_was_interrupted_before_its_manifest_is_completed(corpus, store, monkeypatch):
    expected = prepare_train_split(corpus, store).read_waveform(0)
    (manifest_key,) = (key for key in store.list_keys("inputs") if key.endswith(MANIFEST_FILE))
    manifest = json.loads(store.read(manifest_key))
    manifest["sha256"]["000000"] = "0" * 64  # as if another FLAC encoder had written the lost shard
    store.write(manifest_key, json.dumps(manifest).encode())
    store.delete(manifest_key.replace(MANIFEST_FILE, "000000"))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SplitWriter, "_write_index_and_manifest", interrupt)
        prepare_train_split(corpus, store)
    split = prepare_train_split(corpus, store)
    np.testing.assert_array_equal(split.read_waveform(0), expected)
    assert split.get_shard(0).read_verified() is not None


def test_changed_audio_or_text_changes_the_fingerprint(tmp_path, store):
    directory = write_tsv_corpus(tmp_path / "corpus", 3, 1, 1)
    fingerprints = {prepare_train_split(directory, store).fingerprint}
    samples, rate = soundfile.read(directory / "audio/train0.wav")
    soundfile.write(directory / "audio/train0.wav", -samples, rate)
    fingerprints.add(prepare_train_split(directory, store).fingerprint)
    (directory / "train.tsv").write_text((directory / "train.tsv").read_text().rstrip() + "!")
    fingerprints.add(prepare_train_split(directory, store).fingerprint)
    assert len(fingerprints) == 3


def test_audio_that_changes_after_it_was_hashed_is_not_stored(tmp_path, store):
    directory = write_tsv_corpus(tmp_path / "corpus", 3, 1, 1)
    split_writer = SplitWriter(read_corpus(directory).splits["train"])
    split_writer.compute_fingerprint(map)
    (directory / "audio/train0.wav").chmod(0o600)  # this changes its stamp, but not its content
    assert len(split_writer.run(DirectoryStore(tmp_path / "unchanged")).rows) == 3

    shutil.copy(directory / "audio/dev0.wav", directory / "audio/train1.wav")
    with pytest.raises(InputError, match=r"train1.wav changed while it was read"):
        split_writer.run(store)
    assert not store.list_keys("inputs")


def test_an_unwritable_cache_is_reported_with_its_variable(corpus, store, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(corpus / "train.tsv"))
    with pytest.raises(InputError, match="move it with PANURGE_CACHE"):
        prepare_train_split(corpus, store)


def write_wav(stem, samples, subtype="PCM_16", rate=SAMPLE_RATE):
    path = stem.with_suffix(".wav")
    soundfile.write(path, samples, rate, subtype)
    return path


def make_square_wave(rate):
    """Return a signal that overshoots full scale when it is resampled or encoded."""
    return np.sign(make_scale(5, rate))


# Each function writes a file, given its path without a suffix, and returns its path.
REVISED_FILES = {
    "late start": lambda stem: write_media(
        stem.with_suffix(".mp4"), [make_scale(5)], video_seconds=5, dropped_seconds=[0]
    ),
    "gap": lambda stem: write_media(stem.with_suffix(".mkv"), [make_scale(5)], video_seconds=5, dropped_seconds=[1]),
    "opposite phase": lambda stem: write_wav(stem, make_scale(5)[:, None] * [1, -1]),
    "default track": lambda stem: write_media(
        stem.with_suffix(".mkv"), [make_scale(5, first_second=5), make_scale(5)], default_track=1
    ),
    "float above full scale": lambda stem: write_wav(stem, make_scale(5) * 6, "FLOAT"),
    "two rates": lambda stem: write_joined_mp3(stem.with_suffix(".mp3"), [(44_100, 1), (22_050, 1)]),
    "overrun": lambda stem: write_wav(stem, make_scale(4)[: round(3.3 * SAMPLE_RATE)]),
    "truncated": lambda stem: truncate_to_half(write_media(stem.with_suffix(".mp3"), [make_scale(10)], "mp3")),
}
UNREVISED_FILES = {
    "stereo": lambda stem: write_wav(stem, make_scale(5)[:, None] * [1, 0.5]),
    "video": lambda stem: write_media(
        stem.with_suffix(".mkv"), [make_scale(5), make_scale(5)], video_seconds=9, default_track=0
    ),
    "float at full scale": lambda stem: write_wav(stem, make_square_wave(48_000), "FLOAT", 48_000),
    "float at integer scale": lambda stem: write_wav(stem, make_scale(5) * 32_768, "FLOAT"),
    "codec overshoot": lambda stem: write_media(stem.with_suffix(".mp3"), [make_square_wave(48_000)], "mp3", 48_000),
    "joined at one rate": lambda stem: write_joined_mp3(stem.with_suffix(".mp3"), [(16_000, 1)] * 6),
    "rounded end": lambda stem: write_wav(stem, make_scale(4)[: round(3.8 * SAMPLE_RATE)]),
    "unreadable": lambda stem: truncate_to_half(write_wav(stem, make_scale(10))),
}


def make_segments(path, count):
    """Return `count` segments of `path`: within its second 3, within its second 2, and so on."""
    return [Utterance(str(row), str(path), 3.1 - row, 0.8) for row in range(count)]


def compute_version_1_fingerprint(utterances, path):
    digest = compute_file_digest(path)
    return compute_list_digest(
        (utterance.id, digest, utterance.offset_seconds, utterance.duration_seconds, "", "") for utterance in utterances
    )


def downgrade_to_version_1(store):
    """Remove what only decoder version 2 stores."""
    for key in store.list_keys("inputs"):
        if key.endswith("/decoder-2"):
            store.delete(key)
        elif key.endswith(".json"):
            record = json.loads(store.read(key))
            if record.pop("decoder_version", None):
                store.write(key, json.dumps(record).encode())


@pytest.mark.parametrize("segment_count", [1, 2], ids=["shard", "piece"])
@pytest.mark.parametrize("case", REVISED_FILES)
def test_audio_that_version_1_decoded_differently_has_a_new_fingerprint(
    tmp_path, store, decoded_readers, case, segment_count
):
    path = REVISED_FILES[case](tmp_path / "a")
    utterances = make_segments(path, segment_count)
    split = SplitWriter(utterances).run(store)
    assert split.fingerprint != compute_version_1_fingerprint(utterances, path)
    assert all(key.startswith(f"inputs/{split.fingerprint}/") for key in store.list_keys("inputs"))
    if case == "truncated":
        assert "is cut short" in split.index["flaw"][0].as_py()
    else:
        assert [identify_second(split.read_waveform(row)) for row in range(segment_count)] == [3, 2][:segment_count]

    decoded_readers.clear()
    assert SplitWriter(utterances).run(store).fingerprint == split.fingerprint
    assert not decoded_readers


@pytest.mark.parametrize("case", UNREVISED_FILES)
def test_other_audio_keeps_its_fingerprint_and_a_version_1_split_is_checked_once(
    tmp_path, store, decoded_readers, case
):
    path = UNREVISED_FILES[case](tmp_path / "a")
    utterances = make_segments(path, 2)
    expected = compute_version_1_fingerprint(utterances, path)
    assert SplitWriter(utterances).run(store).fingerprint == expected
    assert len(decoded_readers) == 1

    downgrade_to_version_1(store)
    assert [SplitWriter(utterances).run(store).fingerprint for _ in range(3)] == [expected] * 3
    assert len(decoded_readers) == 2


def test_the_decoder_versions_of_an_unfinished_split_are_read_concurrently(store, monkeypatch):
    keys = {f"inputs/a/shards/{shard}{suffix}" for shard in range(2) for suffix in ("", ".json")}
    barrier = threading.Barrier(2, timeout=10)

    def wait_for_other_read(key):
        barrier.wait()

    monkeypatch.setattr(store, "read", wait_for_other_read)
    assert not writer._has_outdated_records(store, keys)


@pytest.mark.slow
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_split_stored_with_wrong_samples_is_prepared_again_for_a_new_trial(tmp_path, monkeypatch, has_manifest):
    directory = write_tsv_corpus(tmp_path / "corpus")
    samples, _ = soundfile.read(directory / "audio/train0.wav")
    soundfile.write(directory / "audio/train0.wav", samples[:, None] * [1, -0.9], SAMPLE_RATE)
    job = LocalJob(tmp_path, directory)
    with monkeypatch.context() as patch:
        patch.setattr("panurge_models.audio.downmix._MIN_POWER_GAIN", np.inf)  # version 1 always averaged channels
        old_plan = job.make_plan()
    old_splits = old_plan.dataset.splits
    downgrade_to_version_1(job.store)
    if not has_manifest:
        job.store.delete(f"inputs/{old_splits['train'].fingerprint}/shards/{MANIFEST_FILE}")

    new_plan = job.make_plan()
    new_splits = new_plan.dataset.splits
    np.testing.assert_allclose(old_splits["train"].read_waveform(0), 0.05 * samples, atol=1e-4)
    np.testing.assert_allclose(new_splits["train"].read_waveform(0), 0.95 * samples, atol=1e-4)
    assert new_plan.trials.keys().isdisjoint(old_plan.trials)
    assert new_splits["dev"].fingerprint == old_splits["dev"].fingerprint
    plan_in_empty_store = LocalJob(tmp_path / "other", directory).make_plan()
    assert plan_in_empty_store.trials.keys() == new_plan.trials.keys()


def test_a_segment_that_overruns_its_recording_by_two_seconds_is_trimmed_and_counted(tmp_path, store):
    path = write_wav(tmp_path / "a", make_scale(5))
    spans = [(3, 2), (3, 2.3), (3, 3), (4, 3), (3, 5), (5.2, 1)]
    utterances = [Utterance(str(row), str(path), offset, duration) for row, (offset, duration) in enumerate(spans)]
    split = SplitWriter(utterances).run(store)
    assert (split.samples / SAMPLE_RATE).tolist() == [2, 2, 2, 1, 0, 0]
    assert audio_loading.find_trimmed_rows(utterances, split.samples) == [2, 3]
    assert split.index["flaw"][4].as_py() == "it ends at 8.00 s, but {audio} lasts 5.00 s."


def test_running_out_of_memory_is_raised_and_not_stored_as_the_rows_error(tmp_path, store, monkeypatch):
    monkeypatch.setattr(audio_loading, "read_pcm", lambda reader: np.zeros(1 << 60, np.int16))
    utterances = make_segments(write_wav(tmp_path / "a", make_scale(5)), 1)
    with pytest.raises(InputError, match=r"Out of memory while decoding .*a\.wav"):
        SplitWriter(utterances).run(store)
    assert not store.list_keys("inputs")
