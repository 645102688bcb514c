"""Loads models with transformers' built-in classes. A model's own code never runs, and no tensor is left random."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from panurge_models.errors import InputError
from panurge_models.pretrained.model_files import list_weight_files
from panurge_models.pretrained.weight_files import read_tensors
from panurge_models.text_models.files import reject_peft_adapter

CAUSAL_LM = "AutoModelForCausalLM"
SEQ2SEQ_LM = "AutoModelForSeq2SeqLM"
# The tensors that heads discard: the layers of a text encoder, and the other towers of a multimodal LLM.
_DISCARDED_TENSOR_PATTERN = re.compile(r"\b(encoder\.(layers|block)|(vision|audio)_(tower|model))\.")
# What transformers raises for files that are missing, malformed or unsupported.
_LOAD_ERRORS = (
    OSError,
    ValueError,
    RuntimeError,
    TypeError,
    ImportError,
    LookupError,
    AttributeError,
    SafetensorError,
)
_MAX_CAUSE_CHARACTERS = 300
_UNLIMITED_CONTEXT_LENGTH = 1 << 20


def get_model_name(directory: Path) -> str:
    """Return the Hub id of the model in `directory` if that is in the Hub's cache, and otherwise its path."""
    is_hub_snapshot = directory.parent.name == "snapshots" and directory.parents[1].name.startswith("models--")
    if not is_hub_snapshot:
        return str(directory)
    return directory.parents[1].name.removeprefix("models--").replace("--", "/")


@contextmanager
def _use_transformers(directory: Path) -> Iterator[Any]:
    """Yield the transformers module with its output silenced, and report load errors as InputError for `directory`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Marian's tokenizer never uses it
            yield transformers
    except _LOAD_ERRORS as error:
        first_line = str(error).strip().partition("\n")[0] or repr(error)
        raise InputError(
            f"{get_model_name(directory)} cannot be loaded: {first_line[:_MAX_CAUSE_CHARACTERS]}"
        ) from error


def load_config(directory: Path) -> Any:
    """Return the transformers config in `directory`, without the fields that could make loading run code."""
    with _use_transformers(directory) as transformers:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    # The first two can name a kernel to download and run, and the third a pickle to open.
    config._attn_implementation = None
    config._experts_implementation = None
    vars(config).pop("transformers_weights", None)
    return config


def load_processor(directory: Path, auto_class: str = "AutoProcessor") -> Any:
    """Load the processor or tokenizer in `directory` with the transformers class named `auto_class`."""
    with _use_transformers(directory) as transformers:
        processor = getattr(transformers, auto_class).from_pretrained(directory, trust_remote_code=False)
    tokenizer = getattr(processor, "tokenizer", processor)
    # If the tokenizer's files are missing, transformers does not raise: it builds one of a few special tokens.
    if not hasattr(tokenizer, "all_special_ids") or len(tokenizer) <= len(get_special_token_ids(tokenizer)) + 1:
        raise InputError(f"{get_model_name(directory)} has no tokenizer. Save one beside its weights.")
    return processor


def get_special_token_ids(tokenizer: Any) -> set[int]:
    """Return the ids of all special tokens, including the added ones that `all_special_ids` omits."""
    added_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
    return {*tokenizer.all_special_ids, *added_ids}


def _check_shard_index(directory: Path) -> None:
    """Raise ValueError if the safetensors index in `directory` names a shard that would be unpickled."""
    index_path = directory / "model.safetensors.index.json"
    if not index_path.exists():
        return
    for shard_name in json.loads(index_path.read_bytes())["weight_map"].values():
        if not shard_name.endswith(".safetensors"):
            raise ValueError(f"its {index_path.name} names {shard_name}, which is not safetensors.")


def load_model(directory: Path, auto_class: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """Load the model in `directory` in eval mode, with the transformers class named `auto_class`.

    A pytorch_model.bin, which is how NLLB is published, is read with PyTorch's weights-only loader.
    """
    reject_peft_adapter(directory)
    config = load_config(directory)
    uses_safetensors = all(path.suffix == ".safetensors" for path in list_weight_files(directory))
    with _use_transformers(directory) as transformers:
        _check_shard_index(directory)
        model, loading_info = getattr(transformers, auto_class).from_pretrained(
            directory,
            config=config,
            dtype=dtype,
            use_safetensors=uses_safetensors,
            weights_only=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, the default downloads layers from the Hub and runs them
            output_loading_info=True,
        )
    # wav2vec2 uses its mask embedding only in training.
    missing_keys = sorted(name for name in loading_info["missing_keys"] if "masked_spec_embed" not in name)
    if missing_keys:
        raise InputError(
            f"{get_model_name(directory)} lacks {len(missing_keys)} tensors, such as {missing_keys[0]}. "
            "They would be random. Use a complete checkpoint."
        )
    return model.eval()


def load_memory_mapped_model(directory: Path) -> Any:
    """Load the text model in `directory` in the dtype of its files, which are then memory-mapped and not read.

    This is a cheap way to check that the model loads.
    """
    auto_class = SEQ2SEQ_LM if load_config(directory).is_encoder_decoder else CAUSAL_LM
    return load_model(directory, auto_class, "auto")


def count_kept_parameters(directory: Path) -> int:
    """Count the parameters in `directory` that a head keeps in memory. Tied tensors count once."""
    size_by_address = {
        tensor.data_ptr(): tensor.numel()
        for name, tensor in read_tensors(list_weight_files(directory)).items()
        if not _DISCARDED_TENSOR_PATTERN.search(name)
    }
    return sum(size_by_address.values())


def get_inference_dtype(device: torch.device) -> torch.dtype:
    """Return half precision for a CUDA `device`, as bf16 from compute capability 8.0 on, and otherwise fp32."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def get_context_length(config: Any) -> int:
    """Return the maximum number of positions of the decoder that `config` describes."""
    decoder_config = config.get_text_config(decoder=True)
    return getattr(decoder_config, "max_position_embeddings", None) or _UNLIMITED_CONTEXT_LENGTH


@torch.no_grad()
def check_causal_lm(directory: Path, takes_speech: bool = False) -> None:
    """Raise InputError unless the model in `directory` is a causal LLM.

    The model is run, because transformers also loads BERT as a causal LM, and BERT would attend to its own targets.
    With `takes_speech`, the model must also accept input embeddings and return a cache that can be reordered.
    """
    name = get_model_name(directory)
    config = load_config(directory)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is not a causal LLM: it has an encoder and a decoder.")
    if takes_speech and getattr(config.get_text_config(), "hidden_size_per_layer_input", None):
        raise InputError(f"{name} embeds each token again at every layer, so it cannot be given speech.")

    model = load_model(directory, CAUSAL_LM, "auto")
    message = f"{name} is not a causal LLM"
    if takes_speech:
        message += " that accepts input embeddings and has a key-value cache"
    # The rows differ only in their second token, so a causal model gives them the same first logits.
    tokens = torch.tensor([[1, 2], [1, 3]])
    try:
        if takes_speech:
            # The offset gives embeddings of no token, as those of speech are.
            output = model(inputs_embeds=model.get_input_embeddings()(tokens) + 0.01, use_cache=True)
        else:
            output = model(input_ids=tokens, use_cache=True)
        first_logits, second_logits = output.logits[:, 0].float()
        is_causal = torch.allclose(first_logits, second_logits, atol=1e-5)
        lacks_cache = takes_speech and not hasattr(output.cache, "reorder_cache")
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{message}.") from error
    if not is_causal or lacks_cache:
        raise InputError(f"{message}.")
