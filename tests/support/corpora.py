"""A corpus in a language of tones, where each word is one pitch."""

import numpy as np
import soundfile
import yaml

WORDS = {"un": "one", "deux": "two", "trois": "three", "quatre": "four", "cinq": "five", "six": "six"}
SAMPLE_RATE = 16_000


def sample_segment_lengths(count):
    """Return `count` lengths in samples: log-normal with a mean near 6 s, like m-TEDx's segments."""
    return (np.random.default_rng(0).lognormal(1.55, 0.75, count).clip(0.3, 30) * SAMPLE_RATE).astype(np.int64)


def synthesize_speech(words, rng, rate=SAMPLE_RATE):
    times = np.arange(int(0.12 * rate)) / rate
    tones = [np.sin(2 * np.pi * 300 * (1 + list(WORDS).index(word)) * times) * np.hanning(len(times)) for word in words]
    signal = np.concatenate([*tones, np.zeros(rng.integers(10, rate // 20))])
    return (0.4 * signal + 0.01 * rng.standard_normal(len(signal))).astype(np.float32)


def generate_utterances(count, rng, max_word_count):
    for _ in range(count):
        words = rng.choice(list(WORDS), rng.integers(1, max_word_count + 1)).tolist()
        yield synthesize_speech(words, rng), " ".join(words), " ".join(WORDS[word] for word in words)


def write_tsv_corpus(directory, train=29, dev=7, test=5, max_word_count=8, has_pauses=False):
    (directory / "audio").mkdir(parents=True)
    for number, (split, count) in enumerate({"train": train, "dev": dev, "test": test}.items()):
        lines = ["id\taudio\ttranscript\ttranslation"]
        for row, (audio, transcript, translation) in enumerate(
            generate_utterances(count, np.random.default_rng(number), max_word_count)
        ):
            if has_pauses:
                rng = np.random.default_rng([number, row])
                before, after = (rng.normal(0, 0.01, length) for length in rng.integers(0, SAMPLE_RATE // 4, 2))
                audio = np.concatenate([before, audio, after])
            soundfile.write(directory / f"audio/{split}{row}.wav", audio, SAMPLE_RATE)
            lines.append(f"{split}{row}\taudio/{split}{row}.wav\t{transcript}\t{translation}")
        (directory / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return directory


def add_clip(directory, split, name, audio, transcript="un", translation="one"):
    soundfile.write(directory / f"audio/{name}.wav", audio, SAMPLE_RATE)
    with (directory / f"{split}.tsv").open("a") as file:
        file.write(f"{name}\taudio/{name}.wav\t{transcript}\t{translation}\n")


def write_mtedx_corpus(directory, count=6, splits=("train", "valid", "test"), pair="fr-en", audio_format="flac"):
    """Write one talk for each split, and return each split's (audio, transcript, translation) tuples."""
    samples_by_split = {}
    for number, split in enumerate(splits):
        root = directory / pair / "data" / split
        (root / "wav").mkdir(parents=True)
        (root / "txt").mkdir()
        samples_by_split[split] = list(generate_utterances(count, np.random.default_rng(number), 8))
        parts = []
        segments = []
        for audio, _, _ in samples_by_split[split]:
            offset = (sum(map(len, parts)) + 4000) / SAMPLE_RATE
            segments.append(
                {"duration": len(audio) / SAMPLE_RATE, "offset": offset, "speaker_id": "007", "wav": "talk.wav"}
            )
            parts += [np.zeros(4000, np.float32), audio]
        soundfile.write(root / "wav" / f"talk.{audio_format}", np.concatenate(parts), SAMPLE_RATE)
        (root / "txt" / f"{split}.yaml").write_text(yaml.dump(segments, default_flow_style=None, width=200))
        for column, language in enumerate(pair.split("-"), 1):
            (root / "txt" / f"{split}.{language}").write_text(
                "".join(f"{row[column]}\n" for row in samples_by_split[split])
            )
    return samples_by_split
