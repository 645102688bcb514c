"""A small corpus in each layout, with its edge cases. Each writer returns its root and the expected samples."""

import gzip
import io
import json
import zipfile
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr
import xlsxwriter

from tests.support.corpora import SAMPLE_RATE, synthesize_speech

TRANSCRIPTS = ['"Un, dit-elle', "deux ; trois", 'quatre "cinq" NA', "Déjà six"]
TRANSLATIONS = ['"One, she said', "two; three", 'four "five" null', "Six already"]
_WORDS = [["un"], ["deux", "trois"], ["quatre", "cinq", "un"], ["six", "six", "deux", "un"]]


class Sample(NamedTuple):
    split: str
    name: str
    audio: np.ndarray
    transcript: str
    translation: str


def make_samples(seed, has_translations=False, splits=("train", "dev", "test")):
    rng = np.random.default_rng(seed)
    return [
        Sample(
            split,
            f"{split}{index}",
            synthesize_speech(_WORDS[index], rng),
            TRANSCRIPTS[index],
            TRANSLATIONS[index] if has_translations else "",
        )
        for split in splits
        for index in range(4 if split == "train" else 2)
    ]


def _format_line(line):
    if isinstance(line, dict):
        return json.dumps(line)
    return line if isinstance(line, str) else "\t".join(map(str, line))


def write_file(path, content, **audio_options):
    """Write a waveform, or lines of which each is text, a dict to write as JSON, or cells to write as TSV."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        rate = audio_options.pop("rate", SAMPLE_RATE)
        soundfile.write(path, soxr.resample(content, SAMPLE_RATE, rate), rate, **audio_options)
    else:
        data = "".join(f"{_format_line(line)}\n" for line in content).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def select_split(samples, split):
    return [sample for sample in samples if sample.split == split]


def group_by_split(samples):
    return {sample.split: select_split(samples, sample.split) for sample in samples}.items()


def encode_audio(audio, audio_format="FLAC"):
    soundfile.write(file := io.BytesIO(), audio, SAMPLE_RATE, format=audio_format)
    return file.getvalue()


def concatenate_samples(samples):
    """Return one recording of all `samples`, and the start of each in seconds."""
    parts = [part for sample in samples for part in (np.zeros(SAMPLE_RATE // 4, np.float32), sample.audio)]
    return np.concatenate(parts), (np.cumsum(list(map(len, parts)))[::2] / SAMPLE_RATE).tolist()


def _write_common_voice_lists(corpus_directory, samples):
    def make_row(sample):
        kept_quotes = (
            '"' + sample.transcript.replace('"', '""') + '"' if "NA" in sample.transcript else sample.transcript
        )
        return ["c" + sample.name, f"{sample.name}.mp3", "7", kept_quotes, "", 2, 0, "", "fr"]

    header = ["client_id", "path", "sentence_id", "sentence", "sentence_domain", "up_votes", "down_votes", "accents"]
    header += ["locale"]
    for name, split_samples in (*group_by_split(samples), ("validated", samples), ("invalidated", samples[:1])):
        write_file(corpus_directory / f"{name}.tsv", [header, *map(make_row, split_samples)])
    for sample in samples:
        write_file(corpus_directory / f"clips/{sample.name}.mp3", sample.audio, rate=48_000)


def write_common_voice_corpus(directory):
    _write_common_voice_lists(directory / "cv-corpus-19.0-2024-09-13/fr", samples := make_samples(1))
    return directory, samples


def write_covost_corpus(directory):
    _write_common_voice_lists(directory, samples := make_samples(2, has_translations=True))
    write_file(directory / "train.tsv", ["client_id\tpath\tsentence"])  # its splits are not Common Voice's
    rows = [
        [f"{sample.name}.mp3", sample.translation, "train_covost" if sample.name == "train1" else sample.split]
        for sample in samples
    ]
    write_file(
        directory / "covost_v2.fr_en.tsv", [["path", "translation", "split"], *rows, ["train0.mp3", "x", "dev_covost"]]
    )
    return directory, samples


def write_split_covost_corpus(directory):
    _write_common_voice_lists(directory, samples := make_samples(3, has_translations=True))
    for split, split_samples in group_by_split(samples):
        rows = [
            [f"{sample.name}.mp3", sample.transcript, sample.translation.replace('"', '\\"'), "c"]
            for sample in split_samples
        ]
        write_file(
            directory / f"covost_v2.fr_en.{split}.tsv", [["path", "sentence", "translation", "client_id"], *rows]
        )
    return directory, samples


def write_mls_corpus(directory):
    corpus_directory = directory / "mls_french_opus"
    samples = make_samples(4)
    for split, split_samples in group_by_split(samples):
        write_file(
            corpus_directory / split / "transcripts.txt",
            [[f"0{index}_10_{split}", sample.transcript] for index, sample in enumerate(split_samples)],
        )
        for index, sample in enumerate(split_samples):
            write_file(
                corpus_directory / f"{split}/audio/0{index}/10/0{index}_10_{split}.opus",
                sample.audio,
                rate=48_000,
                format="OGG",
                subtype="OPUS",
            )
    write_file(corpus_directory / "train/limited_supervision/9hr/handles.txt", ["00_10_train"])
    return directory, samples


def write_fleurs_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(5)):
        names = [f"1135183678483804229{index}.wav" for index in range(len(split_samples))]
        rows = [
            [12, name, sample.transcript, "normal", "n o r |", len(sample.audio), "MALE"]
            for name, sample in zip(names, split_samples, strict=True)
        ]
        write_file(directory / f"data/fr_fr/{split}.tsv", rows)
        for name, sample in zip(names, split_samples, strict=True):
            write_file(directory / f"data/fr_fr/audio/{split}/{name}", sample.audio, subtype="FLOAT")
    return directory, samples


def write_voxpopuli_corpus(directory):
    corpus_directory = directory / "transcribed_data/fr"
    header = ["id", "raw_text", "normalized_text", "speaker_id", "split", "gender"]
    for split, split_samples in group_by_split(samples := make_samples(6)):
        ids = [f"201{index}0206-0900-PLENARY-15-fr_20180206-16:10:06_{split}" for index in range(len(split_samples))]
        texts = [
            ("", sample.transcript) if index == 1 else (sample.transcript, "normal")
            for index, sample in enumerate(split_samples)
        ]
        write_file(
            corpus_directory / f"asr_{split}.tsv",
            [header, *([name, *pair, "None", split, ""] for name, pair in zip(ids, texts, strict=True))],
        )
        for name, sample in zip(ids, split_samples, strict=True):
            write_file(corpus_directory / f"{name[:4]}/{name}.ogg", sample.audio)
    write_file(directory / "raw_audios/original/2018/session.ogg", samples[0].audio)
    return directory, samples


def write_mediaspeech_corpus(directory):
    for sample in (samples := make_samples(7)):
        write_file(directory / f"FR/{sample.name}.flac", sample.audio)
        write_file(directory / f"FR/{sample.name}.txt", [sample.transcript])
        write_file(directory / f"FR/._{sample.name}.flac", ["a Mac's resource fork"])
    return directory, [sample._replace(split=None) for sample in samples]


def write_african_accented_french_corpus(directory):
    corpus_directory = directory / "African_Accented_French"
    samples = make_samples(8)
    gabon = "afc-gabon_16.06.11_002"
    entries = [
        (
            "train/yaounde/fn_text.txt",
            "/mnt/corpora/Yaounde/read/c1-01/c1-01-0002.wav",
            "train/yaounde/read/c1-01/c1-01-0002",
        ),
        ("train/ca16_conv/transcripts.txt", f"{gabon}_conv_0023.tdf", f"train/ca16/002/{gabon}_conv_0023"),
        ("train/ca16_read/conditioned.txt", f"{gabon}_read_0017", f"train/ca16/002/{gabon}_read_0017"),
        ("train/ca16_read/conditioned.txt", f"{gabon}_read_0018", f"train/ca16/002/{gabon}_read_0018"),
        *(
            ("dev/niger_west_african_fr/transcripts.txt", f"niger/n_1/n_1_{index}.wav", f"dev/niger/n_1/n_1_{index}")
            for index in (1, 2)
        ),
        ("devtest/ca16_read/conditioned.txt", f"{gabon}_read_0017", f"devtest/ca16/002/{gabon}_read_0017"),
        ("test/ca16/prompts.txt", "cameroon_m_006_001", "test/ca16/cameroon_m_006/cameroon_m_006_001"),
    ]
    lists = {"train/yaounde/fn_text.txt": ["/mnt/corpora/Yaounde/answers/c1-01/c1-01-001.wav la question"]}
    write_file(corpus_directory / "speech/train/yaounde/answers/c1-01/c1-01-001.wav", samples[0].audio)
    for (list_path, key, path), sample in zip(entries, samples, strict=True):
        lists.setdefault(list_path, []).append(f"{key}  {sample.transcript} ")
        write_file(corpus_directory / f"speech/{path}.wav", sample.audio)
    for list_path, lines in lists.items():
        write_file(corpus_directory / "transcripts" / list_path, lines)
    return directory, samples


def write_jsonl_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(9)):
        recording, starts = concatenate_samples(split_samples[1:])
        write_file(directory / f"wavs/{split}.wav", recording)
        write_file(directory / f"wavs/{split}-alone.wav", split_samples[0].audio)
        rows = [
            {
                "text": split_samples[0].transcript,
                "audio_filepath": str(directory / f"wavs/{split}-alone.wav"),
                "duration": None,
            }
        ]
        for sample, start in zip(split_samples[1:], starts, strict=True):
            times = {"offset": start, "duration": len(sample.audio) / SAMPLE_RATE}
            rows.append({"audio_filepath": f"wavs/{split}.wav", "text": sample.transcript, "lang": "fr"} | times)
        write_file(directory / f"manifests/{split}_manifest.json", rows)
    write_file(directory / "manifests/config.json", ['{"text": "no manifest"}'])
    return directory / "manifests", samples


def write_granary_corpus(directory):
    samples = [
        sample._replace(split=None, translation=sample.translation * (index % 2))
        for index, sample in enumerate(make_samples(10, has_translations=True))
    ]

    def make_row(sample, task):
        common = {"audio_filepath": f"yodas/fr/{sample.name}.wav", "text": sample.transcript, "duration": "None"}
        answer, target = (sample.translation, "en") if task == "ast" else (sample.transcript, "fr")
        return common | {
            "source_lang": "fr",
            "target_lang": target,
            "taskname": task,
            "answer": answer,
            "utt_id": sample.name,
        }

    write_file(directory / "fr/yodas/fr_asr.jsonl", [make_row(sample, "asr") for sample in samples[:-1]])
    write_file(
        directory / "fr/yodas/fr_ast-en.jsonl", [make_row(sample, "ast") for sample in samples if sample.translation]
    )
    for sample in samples:
        write_file(directory / f"yodas/fr/{sample.name}.wav", sample.audio)
    return directory / "fr", samples


def _write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)


def write_parquet_corpus(directory):
    def make_row(sample):
        audio = {"bytes": encode_audio(sample.audio, "WAV"), "path": "/home/someone/x.wav"}
        return {
            "id": 12,
            "path": "x.wav",
            "audio": audio,
            "begin_time": 100.0,
            "transcription": "normal",
            "raw_transcription": sample.transcript,
        }

    for split, split_samples in group_by_split(samples := make_samples(11)):
        name = "validation" if split == "dev" else split
        for part, rows in enumerate((split_samples[:1], split_samples[1:])):
            _write_parquet(directory / f"fr_fr/{name}-0000{part}-of-00002.parquet", list(map(make_row, rows)))
    _write_parquet(directory / "fr_fr/9_hours-00000-of-00001.parquet", [make_row(samples[0])])
    return directory, samples


def write_yodas_granary_corpus(directory):
    samples = [
        sample._replace(split=None, translation=sample.translation * (index < 5))
        for index, sample in enumerate(make_samples(12, has_translations=True))
    ]
    for name, split_samples in (("fr000/ast", samples[:5]), ("fr100/asr_only", samples[5:])):
        rows = [
            {
                "utt_id": sample.name,
                "audio": {"bytes": encode_audio(sample.audio), "path": None},
                "duration": len(sample.audio) / SAMPLE_RATE,
            }
            | {"text": sample.transcript, "translation_en": sample.translation or None, "original_audio_offset": 61.5}
            for sample in split_samples
        ]
        _write_parquet(directory / f"data/{name}/00000000.parquet", rows)
    return directory, samples


def write_audiofolder_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(13)):
        corpus_directory = directory / ("validation" if split == "dev" else split)
        quoted = [sample.transcript.replace('"', '""') for sample in split_samples]
        write_file(
            corpus_directory / "metadata.csv",
            ["file_name,transcription", *(f'a/{index}.flac,"{text}"' for index, text in enumerate(quoted))],
        )
        for index, sample in enumerate(split_samples):
            write_file(corpus_directory / f"a/{index}.flac", sample.audio)
    return directory, samples


def write_flat_audiofolder_corpus(directory):
    for sample in (samples := make_samples(14)):
        write_file(directory / f"data/{sample.split}/{sample.name}.wav", sample.audio)
    write_file(
        directory / "metadata.jsonl",
        [{"file_name": f"data/{sample.split}/{sample.name}.wav", "sentence": sample.transcript} for sample in samples],
    )
    return directory, samples


def write_kaldi_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(15)):
        corpus_directory = directory / "data" / split
        recording, starts = concatenate_samples(split_samples)
        write_file(
            corpus_directory / "text", [f"{sample.name} {sample.transcript}" for sample in reversed(split_samples)]
        )
        write_file(corpus_directory / "utt2spk", [f"{sample.name}\tspeaker" for sample in split_samples])
        if split == "train":
            write_file(directory / "downloads/a talk.flac", recording)
            write_file(corpus_directory / "wav.scp", ["talk flac -c -d -s 'downloads/a talk.flac' |"])
            ends = [
                start + len(sample.audio) / SAMPLE_RATE
                for sample, start in zip(split_samples[:-1], starts, strict=False)
            ] + ["-1.0"]
            write_file(
                corpus_directory / "segments",
                [
                    f"{sample.name} talk {start_seconds} {end}"
                    for sample, start_seconds, end in zip(split_samples, starts, ends, strict=True)
                ],
            )
            continue
        for sample in split_samples:
            write_file(directory / f"downloads/{sample.name}.wav", np.stack([sample.audio[::-1], sample.audio], 1))
        write_file(
            corpus_directory / "wav.scp",
            [
                f"{sample.name} /opt/bin/sph2pipe -f wav -p -c 2 downloads/{sample.name}.wav |"
                for sample in split_samples
            ],
        )
    write_file(directory / "data/train_sp/wav.scp", ["sp0.9 sox a.wav -t wav - speed 0.9 |"])
    return directory, samples


def _write_lhotse_recording(directory, split, split_samples):
    audio, starts = concatenate_samples(split_samples)
    write_file(directory / f"download/{split}.wav", np.stack([audio[::-1], audio], 1))
    source = {"type": "file", "channels": [0, 1], "source": f"download/{split}.wav"}
    recording = {"id": "r", "sources": [source], "transforms": [{"name": "Resample", "kwargs": {}}]}
    return recording, [
        {
            "id": sample.name,
            "recording_id": "r",
            "start": start,
            "duration": len(sample.audio) / SAMPLE_RATE,
            "channel": 1,
        }
        | {"text": sample.transcript, "custom": {"translated_text": {"eng": sample.translation}}}
        for sample, start in zip(split_samples, starts, strict=True)
    ]


def write_lhotse_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(16, has_translations=True)):
        recording, supervisions = _write_lhotse_recording(directory, split, split_samples)
        write_file(directory / f"data/manifests/cv-fr_recordings_{split}.jsonl.gz", [recording])
        write_file(directory / f"data/manifests/cv-fr_supervisions_{split}.jsonl.gz", supervisions)
    return directory, samples


def write_lhotse_cuts_corpus(directory):
    for split, split_samples in group_by_split(samples := make_samples(17, has_translations=True)):
        recording, supervisions = _write_lhotse_recording(directory, split, split_samples)
        cuts = [
            {"id": str(start), "start": start, "recording": recording, "type": "MonoCut"}
            | {"supervisions": [sample | {"start": sample["start"] - start} for sample in cut_supervisions]}
            for start, cut_supervisions in ((0.125, supervisions[:2]), (0.75, supervisions[1:]))
        ]
        write_file(
            directory / f"data/cv_cuts_{split}.jsonl.gz", [*cuts, {"id": "pad", "duration": 1, "type": "PaddingCut"}]
        )
    return directory / "data", samples


def write_fairseq_corpus(directory):
    samples = make_samples(18, has_translations=True)
    header = ["id", "audio", "n_frames", "tgt_text", "speaker"]
    (corpus_directory := directory / "fr-en").mkdir(parents=True)
    with zipfile.ZipFile(corpus_directory / "flac.zip", "w") as archive:
        for sample in samples:
            archive.writestr(sample.name, encode_audio(sample.audio))
        slices = {
            entry.filename: f"flac.zip:{entry.header_offset + 30 + len(entry.filename)}:{entry.file_size}"
            for entry in archive.infolist()
        }
    for split, split_samples in group_by_split(samples):
        for task, field in (("st", "translation"), ("asr", "transcript")):
            rows = [
                [sample.name, slices[sample.name], len(sample.audio), getattr(sample, field), "s"]
                for sample in split_samples
            ]
            write_file(corpus_directory / f"{'valid' if split == 'dev' else split}_{task}.tsv", [header, *rows])
    write_file(corpus_directory / "config_st.yaml", [f"audio_root: {corpus_directory}", "use_audio_input: true"])
    return directory, samples


def write_fairseq_manifest_corpus(directory):
    header = ["id", "audio", "n_frames", "tgt_text", "speaker", "tgt_lang", "src_text", "src_lang"]
    for split, split_samples in group_by_split(samples := make_samples(19, has_translations=True)):
        rows = [
            [sample.name, f"audio/{sample.name}.wav", 1, sample.translation, "s", "en", sample.transcript, "fr"]
            for sample in split_samples
        ]
        escaped = [[str(cell).replace('"', '\\"') for cell in row] for row in rows]
        write_file(directory / f"manifests/{'valid' if split == 'dev' else split}.tsv", [header, *escaped])
        for sample in split_samples:
            write_file(directory / f"audio/{sample.name}.wav", sample.audio)
    return directory / "manifests", samples


def write_lhotse_json_corpus(directory):
    for split, samples in group_by_split(expected := make_samples(20, has_translations=True)):
        recording, supervisions = _write_lhotse_recording(directory, split, samples)
        cut = {"id": split, "start": 0, "supervisions": supervisions, "recording": recording, "type": "MonoCut"}
        write_file(directory / f"data/cuts_{split}.json", [json.dumps([cut], indent=2)])
    return directory / "data", expected


def write_librispeech_corpus(directory):
    for split, samples in group_by_split(expected := make_samples(21)):
        for index, sample in enumerate(samples):
            subset = f"train-clean-{100 + 260 * (index % 2)}" if split == "train" else f"{split}-clean"
            chapter = directory / f"LibriSpeech/{subset}/{index}/7"
            write_file(chapter / f"{index}-7-0000.flac", sample.audio)
            write_file(chapter / f"{index}-7.trans.txt", [f"{index}-7-0000 {sample.transcript}"])
    write_file(directory / "LibriSpeech/test-other/9/7/9-7.trans.txt", ["9-7-0000 OTHER"])
    return directory, expected


def write_speechbrain_corpus(directory):
    for split, samples in group_by_split(expected := make_samples(22)):
        recording, starts = concatenate_samples(samples[1:])
        write_file(directory / f"wav/{split}.wav", recording, rate=2 * SAMPLE_RATE)
        write_file(directory / f"wav/{split}-alone.wav", samples[0].audio)
        sources = [f"{{data_root}}/wav/{split}-alone.wav"]
        for sample, start in zip(samples[1:], starts, strict=True):
            first = round(2 * SAMPLE_RATE * start)
            sources += [
                {"file": f"{{data_root}}/wav/{split}.wav", "start": first, "stop": first + 2 * len(sample.audio)}
            ]
        entries = {
            sample.name: {
                "wav": source,
                "length": len(sample.audio) / SAMPLE_RATE,
                "spk_id": "s",
                "wrd": sample.transcript,
            }
            for sample, source in zip(samples, sources, strict=True)
        }
        write_file(directory / f"save/{'valid' if split == 'dev' else split}.json", [json.dumps(entries, indent=4)])
    return directory, expected


def write_workbook(path, **sheets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with xlsxwriter.Workbook(path, {"default_date_format": "mm:ss.00"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)


def _write_session(path, samples):
    """Write one recording, and return each sample's start and end in whole milliseconds."""
    samples = [sample._replace(audio=sample.audio[: len(sample.audio) // 16 * 16]) for sample in samples]
    recording, starts = concatenate_samples(samples)
    write_file(path, recording)
    spans = [
        (round(1000 * start_seconds), round(1000 * start_seconds) + len(sample.audio) // 16)
        for start_seconds, sample in zip(starts, samples, strict=True)
    ]
    return samples, spans


def write_xlsx_corpus(directory):
    expected = []
    sheets = {}
    for split, samples in group_by_split(make_samples(23, has_translations=True)):
        samples, spans = _write_session(directory / f"{split}.wav", samples)
        sheets[split] = [["Enquête audio"], [], ["Fichier", "Début (s)", "Fin (s)", "Texte", "Traduction"]] + [
            [f"{split}.wav", start / 1000, end / 1000, sample.transcript, sample.translation]
            for sample, (start, end) in zip(samples, spans, strict=True)
        ]
        expected += samples
    write_workbook(directory / "enquête.xlsx", **sheets)
    return directory, expected


def write_elan(path, spans, tiers, media=""):
    """The first of `tiers` is aligned with `spans`, and the others refer to it. Each is (participant, texts)."""
    slots = [f'<TIME_SLOT TIME_SLOT_ID="ts{index}" TIME_VALUE="{ms}"/>' for index, ms in enumerate(sum(spans, ()))]
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', f"<ANNOTATION_DOCUMENT><HEADER>{media}</HEADER>"]
    lines += ["<TIME_ORDER>", *slots, "</TIME_ORDER>"]
    for depth, (name, (participant, texts)) in enumerate(tiers.items()):
        lines.append(f'<TIER TIER_ID="{name}" PARTICIPANT="{participant}">')
        for index, text in enumerate(texts):
            tag = "ALIGNABLE_ANNOTATION"
            link = f'TIME_SLOT_REF1="ts{2 * index}" TIME_SLOT_REF2="ts{2 * index + 1}"'
            if depth:
                tag = "REF_ANNOTATION"
                link = f'ANNOTATION_REF="a{depth - 1}_{index}"'
            value = f"<ANNOTATION_VALUE>{escape(text)}</ANNOTATION_VALUE>"
            lines.append(f'<ANNOTATION><{tag} ANNOTATION_ID="a{depth}_{index}" {link}>{value}</{tag}></ANNOTATION>')
        lines.append("</TIER>")
    write_file(path, [*lines, "</ANNOTATION_DOCUMENT>"])


def write_elan_corpus(directory):
    expected = []
    for split, samples in group_by_split(make_samples(24, has_translations=True)):
        samples, spans = _write_session(directory / f"{split}/session/récit 1.wav", samples)
        media = '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/terrain/r%C3%A9cit%201.wav" TIME_ORIGIN="100"/>'
        tiers = {
            "ref@A": ("Awa", [sample.name for sample in samples]),
            "tx@A": ("Awa", [sample.transcript for sample in samples]),
            "ft@A": ("Awa", [sample.translation for sample in samples]),
        }
        write_elan(
            directory / f"{split}/session/final.eaf",
            [(start - 100, end - 100) for start, end in spans],
            tiers,
            media,
        )
        expected += samples
    return directory, expected


def write_textgrid(path, tiers, encoding="utf-16"):
    """Each tier is a list of (start, end, text), in seconds."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", "xmax = 99", "tiers? <exists>"]
    lines += [f"size = {len(tiers)}", "item []:"]
    for number, (name, intervals) in enumerate(tiers.items(), 1):
        lines += [f"item [{number}]:", 'class = "IntervalTier"', f'name = "{name}"', "xmin = 0", "xmax = 99"]
        lines.append(f"intervals: size = {len(intervals)}")
        for index, (start, end, text) in enumerate(intervals, 1):
            quoted = text.replace('"', '""')
            lines += [f"intervals [{index}]:", f"xmin = {start}", f"xmax = {end}", f'text = "{quoted}"']
    path.write_text("\n".join([*lines, ""]), encoding)


def write_textgrid_corpus(directory):
    expected = []
    for split, samples in group_by_split(make_samples(25, has_translations=True)):
        samples, spans = _write_session(directory / f"{split}.wav", samples)
        rows = [(start / 1000, end / 1000, sample) for (start, end), sample in zip(spans, samples, strict=True)]
        tiers = {
            "Awa": [(0, rows[0][0], ""), *((start, end, sample.transcript) for start, end, sample in rows)],
            "Traduction": [(start + 0.01, end, sample.translation) for start, end, sample in rows],
        }
        write_textgrid(directory / f"{split}.TextGrid", tiers)
        expected += samples
    return directory, expected


def write_srt_corpus(directory):
    expected = []
    for split, samples in group_by_split(make_samples(26)):
        samples, spans = _write_session(directory / f"{split}/film.flac", samples)
        times = [" --> ".join(f"00:00:{ms // 1000:02},{ms % 1000:03}" for ms in span) for span in spans]
        texts = [f"<i>{sample.transcript}</i>".replace(" ", "\n", 1) for sample in samples]
        cues = [f"{number}\n{time}\n{text}\n" for number, (time, text) in enumerate(zip(times, texts, strict=True), 1)]
        (directory / f"{split}/film.fr.srt").write_text("\n".join(cues), "cp1252", newline="\r\n")
        expected += samples
    return directory, expected


# The layout that must be detected in each writer's corpus.
WRITERS = {
    write_common_voice_corpus: "common_voice",
    write_covost_corpus: "covost",
    write_split_covost_corpus: "covost",
    write_mls_corpus: "mls",
    write_fleurs_corpus: "fleurs",
    write_voxpopuli_corpus: "voxpopuli",
    write_mediaspeech_corpus: "mediaspeech",
    write_african_accented_french_corpus: "african_accented_french",
    write_jsonl_corpus: "jsonl",
    write_granary_corpus: "granary",
    write_parquet_corpus: "parquet",
    write_yodas_granary_corpus: "parquet",
    write_audiofolder_corpus: "audiofolder",
    write_flat_audiofolder_corpus: "audiofolder",
    write_kaldi_corpus: "kaldi",
    write_lhotse_corpus: "lhotse",
    write_lhotse_cuts_corpus: "lhotse",
    write_fairseq_corpus: "fairseq",
    write_fairseq_manifest_corpus: "fairseq",
    write_lhotse_json_corpus: "lhotse",
    write_librispeech_corpus: "librispeech",
    write_speechbrain_corpus: "json",
    write_xlsx_corpus: "xlsx",
    write_elan_corpus: "elan",
    write_textgrid_corpus: "textgrid",
    write_srt_corpus: "srt",
}


def upload_directory(directory, store):
    for path in (path for path in directory.rglob("*") if path.is_file()):
        store.upload(path, path.relative_to(directory).as_posix())
