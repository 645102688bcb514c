"""Recordings in the synthetic tone language, tiny teachers, and a labelling job that runs without Ray."""

import json
import shutil

import jiwer
import numpy as np
import yaml

from panurge.config.label_loading import load_label_job
from panurge.config.parsing import nest_keys
from panurge.labelling.pipeline import Executors, LabellingPipeline
from tests.support.corpora import SAMPLE_RATE, synthesize_speech
from tests.support.layouts import write_file
from tests.support.steno import pull_model

SENTENCES = [
    "un deux trois quatre six un",
    "six cinq un deux un trois",
    "trois un six cinq deux six",
    "un six cinq trois un deux",
]


def write_two_teachers(job, directory):
    """Pull the model of `job` into `directory`, copy it, and return both paths."""
    first = pull_model(job, directory / "first")
    second = shutil.copytree(first, directory / "second")
    return [str(first), str(second)]


def write_recording(path, sentences, seed=0):
    """Write `sentences` over noise, 1.15 s each. The noise is quietest between two sentences."""
    rng = np.random.default_rng(seed)
    segments = []
    for sentence in sentences:
        speech = synthesize_speech(sentence.split(), rng)
        segment = rng.normal(0, 0.01, round(1.15 * SAMPLE_RATE))
        segment[:1600] *= 0.8
        segment[-1600:] *= 0.8
        segment[3000 : 3000 + len(speech)] = speech
        segments.append(segment)
    write_file(path, np.concatenate(segments))


def write_label_job(directory, keys):
    """Write `directory`/labelled.yaml. `keys` are dotted, and None removes one."""
    keys = {"name": "labelled", "storage": "runs", "label.recordings": "raw", "label.held_out": []} | keys
    if keys.get("label.teachers"):
        keys["label.max_seconds"] = 2
    path = directory / "labelled.yaml"
    path.write_text(yaml.dump(nest_keys({key: value for key, value in keys.items() if value is not None})))
    return path


def run_label_job(path, *overrides, model_executor=map):
    pipeline = LabellingPipeline(load_label_job(path, overrides))
    return pipeline.run(Executors(files=map, models=model_executor))


def write_ctc_teacher(directory):
    """Write a wav2vec 2.0 CTC model with random weights."""
    import transformers

    directory.mkdir()
    vocabulary_path = directory / "vocab.json"
    vocabulary_path.write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "b": 4}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(vocabulary_path)
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(directory)
    config = transformers.Wav2Vec2Config(
        vocab_size=5, conv_dim=[8] * 7, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.set_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    return str(directory)


def write_qwen_teacher(directory):
    """Write a Qwen3-ASR with random weights."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {piece: index for index, piece in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    special_tokens = {"audio_token": "<|audio|>", "audio_bos_token": "<|start|>", "audio_eos_token": "<|end|>"}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=special_tokens)
    template = (
        "{% for m in messages %}{% for c in m.content %}{{ c.text if c.type == 'text' else '<|audio|>' }}"
        "{% endfor %}{% endfor %}"
    )
    feature_extractor = transformers.Qwen3ASRFeatureExtractor()
    transformers.Qwen3ASRProcessor(feature_extractor, tokenizer, chat_template=template).save_pretrained(directory)
    config = transformers.Qwen3ASRConfig(
        audio_config={
            "d_model": 8,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 16,
            "downsample_hidden_size": 2,
            "output_dim": 16,
        },
        text_config={
            "model_type": "qwen3",
            "vocab_size": len(tokenizer),
            "hidden_size": 16,
            "intermediate_size": 16,
            "head_dim": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        audio_token_id=tokenizer.convert_tokens_to_ids("<|audio|>"),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.set_seed(0)
    transformers.Qwen3ASRForConditionalGeneration(config).save_pretrained(directory)
    return str(directory)


def match_sentences(texts):
    """Replace each of `texts` by the entry of `SENTENCES` within 20% CER of it, since a tiny teacher misspells."""
    return [next((sentence for sentence in SENTENCES if jiwer.cer(sentence, text) < 0.2), text) for text in texts]
