"""Makes the demo's synthetic corpus: French sentences from a small grammar, spoken by eSpeak NG.

usage: python scripts/make_demo_corpus.py      (needs espeak-ng)

No sentence and no voice occurs in two splits.
"""

import itertools
import random
import subprocess
import tempfile
from pathlib import Path

import av
import numpy as np

from panurge_models.audio.io import SAMPLE_RATE, read_audio

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "platform/panurge/runner/demo_files/corpus"
SPLITS = {
    "train": (1280, ["m1", "m2", "m4", "m6", "m7", "f1", "f3", "f5"]),
    "dev": (100, ["m5", "f4"]),
    "test": (100, ["m3", "f2"]),
}
SUBJECTS = {
    "Le géant": "The giant",
    "La reine": "The queen",
    "Mon frère": "My brother",
    "Ta voisine": "Your neighbour",
    "Le marin": "The sailor",
    "Un enfant": "A child",
    "Notre oncle": "Our uncle",
    "Le docteur": "The doctor",
}
VERBS = {
    "cherche": "looks for",
    "achète": "buys",
    "regarde": "watches",
    "dessine": "draws",
    "lave": "washes",
    "oublie": "forgets",
    "apporte": "brings",
}
OBJECTS = {
    "un bateau": "boat",
    "une valise": "suitcase",
    "un chapeau": "hat",
    "une bouteille": "bottle",
    "un livre": "book",
    "une chaise": "chair",
    "un panier": "basket",
    "une voiture": "car",
}
ADJECTIVES = {"": "", "rouge": "red", "jaune": "yellow", "magique": "magic", "solide": "sturdy"}
ENDINGS = {"": "", "ce matin": "this morning", "au marché": "at the market", "le soir": "in the evening"}


def join_words(*words: str) -> str:
    return " ".join(filter(None, words)) + "."


def generate_sentence_pairs() -> list[tuple[str, str]]:
    """Return every sentence of the grammar, in French and in English."""
    pairs = []
    for subject, verb, noun, adjective, ending in itertools.product(SUBJECTS, VERBS, OBJECTS, ADJECTIVES, ENDINGS):
        french = join_words(subject, verb, noun, adjective, ending)
        english = join_words(SUBJECTS[subject], VERBS[verb], "a", ADJECTIVES[adjective], OBJECTS[noun], ENDINGS[ending])
        pairs.append((french, english))
    return pairs


def synthesize_speech(text: str, voice: str, rng: random.Random) -> np.ndarray:
    speed = rng.randint(150, 190)
    pitch = rng.randint(30, 70)
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        command = ["espeak-ng", "-z", "-v", f"fr+{voice}", "-s", str(speed), "-p", str(pitch), "-w", file.name, text]
        subprocess.run(command, check=True)
        return read_audio(Path(file.name))


def write_opus(path: Path, samples: np.ndarray) -> None:
    with av.open(path, "w", format="ogg", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("libopus", rate=SAMPLE_RATE, layout="mono")
        stream.cctx.bit_rate = 11_000
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])


def main() -> None:
    rng = random.Random(0)
    unused = generate_sentence_pairs()
    rng.shuffle(unused)
    (OUTPUT_DIRECTORY / "audio").mkdir(parents=True, exist_ok=True)
    description = "Synthetic speech: eSpeak NG voices reading sentences from a small grammar.\n"
    (OUTPUT_DIRECTORY / "about.txt").write_text(description)
    pause = np.zeros(SAMPLE_RATE // 20, np.float32)
    for split, (count, voices) in SPLITS.items():
        rows = ["id\taudio\toffset\tduration\tspeaker\ttranscript\ttranslation"]
        for voice in voices:
            parts = []
            offset = 0
            for number in range(count // len(voices)):
                french, english = unused.pop()
                speech = synthesize_speech(french, voice, rng)
                times = f"{offset / SAMPLE_RATE:.3f}\t{len(speech) / SAMPLE_RATE:.3f}"
                rows.append(f"{voice}-{number:03d}\taudio/{voice}.opus\t{times}\t{voice}\t{french}\t{english}")
                parts += [speech, pause]
                offset += len(speech) + len(pause)
            write_opus(OUTPUT_DIRECTORY / "audio" / f"{voice}.opus", np.concatenate(parts))
        (OUTPUT_DIRECTORY / f"{split}.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
