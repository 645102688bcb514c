"""Tiny text models of each family, with random weights, saved as their publishers save them."""

import io
import json
import string
import warnings

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.corpora import WORDS

LLM_FAMILIES = ["llama", "gpt2", "gemma2", "gemma3"]
DECODER_FAMILIES = ["marian", "mbart", "mbart50", "nllb", "m2m", "t5"]
# The codes of French and of English.
LANGUAGE_CODES = {
    "mbart": ("fr_XX", "en_XX"),
    "mbart50": ("fr_XX", "en_XX"),
    "nllb": ("fra_Latn", "eng_Latn"),
    "m2m": ("fr", "en"),
}
SMALL_HUB_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Like Llama's, it inserts the date, and ends a turn with a token other than EOS.
CHAT_TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for message in messages %}"
    "{{ message.role }}:\n{{ message.content }}<|turn|>\n{% endfor %}"
)
UNSET_DECODER_KEYS = dict.fromkeys(f"model.decoder.{key}" for key in ("layers", "heads", "width"))
_TOKENIZER_TEXTS = [" ".join([*WORDS, *WORDS.values()])] * 2
_FAIRSEQ_SPECIAL_PIECES = ["<s>", "<pad>", "</s>", "<unk>"]


def _train_llm_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>", "<|turn|>"],
        show_progress=False,
    )
    backend.train_from_iterator(_TOKENIZER_TEXTS, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _build_llm_model(family, token_count):
    # More output rows than tokens, as in Phi-2.
    fields = {"vocab_size": token_count + 40, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=128, **fields)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    fields |= sizes
    if family == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**fields))
    fields |= {"num_key_value_heads": 1, "tie_word_embeddings": True, "attention_dropout": 0.1}
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields))
    if family == "mixtral":
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**fields, num_local_experts=3))
    fields["head_dim"] = 8
    if family == "gemma4":
        config = transformers.Gemma4TextConfig(**fields, hidden_size_per_layer_input=4, vocab_size_per_layer_input=9)
        return transformers.Gemma4ForCausalLM(config)
    if family == "gemma3":
        config = transformers.Gemma3Config(text_config=fields, vision_config=sizes, initializer_range=0.3)
        return transformers.Gemma3ForConditionalGeneration(config)
    config = transformers.Gemma2Config(**fields, final_logit_softcapping=2.0, sliding_window=8)
    return transformers.Gemma2ForCausalLM(config)


def _build_llm(family):
    tokenizer = _train_llm_tokenizer()
    if family != "gpt2":
        tokenizer.chat_template = CHAT_TEMPLATE
    return _build_llm_model(family, len(tokenizer)), tokenizer


def _train_sentencepiece_tokenizer(family, directory):
    """Return a Marian or M2M-100 tokenizer. These read their pieces from files, which are written in `directory`."""
    model_proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TOKENIZER_TEXTS),
        model_writer=model_proto,
        vocab_size=30,
        minloglevel=2,
        hard_vocab_limit=False,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_proto.getvalue())
    pieces = [processor.id_to_piece(piece_id) for piece_id in range(3, len(processor))]
    pieces = [*_FAIRSEQ_SPECIAL_PIECES, *pieces] if family == "m2m" else ["</s>", "<unk>", *pieces, "<pad>"]
    source_path = directory / "source.spm"
    target_path = directory / "target.spm"
    vocabulary_path = directory / "vocab.json"
    source_path.write_bytes(model_proto.getvalue())
    target_path.write_bytes(model_proto.getvalue())
    vocabulary_path.write_text(json.dumps({piece: piece_id for piece_id, piece in enumerate(pieces)}))
    if family == "m2m":
        return transformers.M2M100Tokenizer(str(vocabulary_path), str(source_path))
    with warnings.catch_warnings(action="ignore"):
        return transformers.MarianTokenizer(str(source_path), str(target_path), str(vocabulary_path))


def make_nllb_tokenizer(pieces):
    vocabulary = {piece: piece_id for piece_id, piece in enumerate([*_FAIRSEQ_SPECIAL_PIECES, *pieces])}
    return transformers.NllbTokenizer(vocab=vocabulary)


def _build_decoder_tokenizer(family, directory):
    if family in ("marian", "m2m"):
        return _train_sentencepiece_tokenizer(family, directory)
    # One word has no piece of its own, so that it is split into letters.
    word_pieces = [f"\u2581{word}" for word in _TOKENIZER_TEXTS[0].split() if word != "six"]
    pieces = ["\u2581", *string.ascii_letters, *word_pieces]
    if family == "nllb":
        return make_nllb_tokenizer(pieces)
    scored_pieces = [(piece, -1.0) for piece in pieces]
    if family == "t5":
        vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored_pieces]
        return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=2)
    tokenizer_class = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
    return tokenizer_class(vocab=[*((piece, 0.0) for piece in _FAIRSEQ_SPECIAL_PIECES), *scored_pieces])


def _build_decoder_model(family, tokenizer):
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3}
        config = transformers.T5Config(
            **sizes, vocab_size=len(tokenizer) + 3, decoder_start_token_id=0, initializer_factor=2.0
        )
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24, "layerdrop": 0.5}
    fields = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    fields |= {"d_model": 16, "vocab_size": len(tokenizer), "max_position_embeddings": 64, "init_std": 0.5}
    fields |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family == "marian":
        config = transformers.MarianConfig(**fields, decoder_start_token_id=tokenizer.pad_token_id)
        return transformers.MarianMTModel(config)
    if family == "m2m":  # its language tokens follow its vocabulary
        fields["vocab_size"] = max(tokenizer.lang_code_to_id.values()) + 9
    if family in ("nllb", "m2m"):
        return transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**fields))
    return transformers.MBartForConditionalGeneration(transformers.MBartConfig(**fields))


def write_text_model(directory, family):
    torch.manual_seed(0)
    directory.mkdir(parents=True)
    if family in DECODER_FAMILIES:
        tokenizer = _build_decoder_tokenizer(family, directory)
        model = _build_decoder_model(family, tokenizer)
    else:
        model, tokenizer = _build_llm(family)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    if family == "nllb":  # it is published as a pickle
        (directory / "model.safetensors").unlink()
        torch.save(model.state_dict(), directory / "pytorch_model.bin")


def get_target_language(family):
    """Return the code of English in a multilingual `family`, and None in any other."""
    return LANGUAGE_CODES[family][1] if family in LANGUAGE_CODES else None


def get_language_token(family):
    code = get_target_language(family)
    return f"__{code}__" if family == "m2m" else code


def _make_job_keys(model_keys):
    return UNSET_DECODER_KEYS | {f"model.{key}": value for key, value in model_keys.items()}


def make_llm_keys(directory, **model_keys):
    """Return the keys that turn the default test job into a speech LLM on the LLM in `directory`."""
    defaults = {"kind": "speech_llm", "llm": directory, "projector": {"width": 16, "stack_frames": 8}}
    return _make_job_keys(defaults | model_keys)


def make_decoder_keys(directory, **model_keys):
    """Return the keys that give the default test job the text decoder in `directory`, which is named by its family."""
    defaults = {"text_decoder": directory, "target_language": get_target_language(directory.name)}
    return _make_job_keys(defaults | model_keys)
