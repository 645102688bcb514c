import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from panurge_models.errors import InputError
from panurge_models.pretrained.weight_files import copy_as_safetensors
from panurge_models.text_models.files import list_text_model_files
from panurge_models.text_models.loading import CAUSAL_LM, SEQ2SEQ_LM, count_kept_parameters, load_model
from panurge_models.text_models.tokenizer import TextTokenizer
from tests.support.text_models import DECODER_FAMILIES


def get_auto_class(family):
    return SEQ2SEQ_LM if family in DECODER_FAMILIES else CAUSAL_LM


def write_shard_index(directory, tensor_names, shard_name):
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensor_names, shard_name)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.fixture
def llama_copy(text_model, tmp_path):
    return shutil.copytree(text_model("llama"), tmp_path / "llm")


@pytest.mark.parametrize("family", ["marian", "t5", "gemma3"])
def test_parameter_count_excludes_discarded_parts(text_model, family):
    model = load_model(text_model(family), get_auto_class(family))
    kept_modules = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    expected = sum(parameter.numel() for parameter in kept_modules.parameters())
    assert expected / 2 < count_kept_parameters(text_model(family)) < expected * 1.15
    assert expected * 1.15 < model.num_parameters()


@pytest.mark.parametrize("family", ["nllb", "t5", "llama"])
def test_safetensors_copy_of_a_pickle_stores_tied_tensors_once_and_loads_the_same_model(text_model, tmp_path, family):
    model = load_model(text_model(family), get_auto_class(family))
    expected = model.state_dict()
    source = shutil.copytree(text_model(family), tmp_path / family)
    (source / "model.safetensors").unlink(missing_ok=True)
    torch.save(expected, source / "pytorch_model.bin")

    copy_as_safetensors(list_text_model_files(source), tmp_path / "copy", is_text_model=True)
    stored = load_file(tmp_path / "copy/model.safetensors")
    assert len(stored) < len(expected)
    assert sum(tensor.numel() for tensor in stored.values()) == model.num_parameters()
    actual = load_model(tmp_path / "copy", get_auto_class(family)).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_config_cannot_select_custom_code_or_kernels(llama_copy):
    config_path = llama_copy / "config.json"
    custom_fields = {"_attn_implementation": "someone/kernel", "auto_map": {"AutoModelForCausalLM": "custom.Model"}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | custom_fields))
    (llama_copy / "custom.py").write_text("raise SystemExit")
    model = load_model(llama_copy, CAUSAL_LM)
    assert type(model) is transformers.LlamaForCausalLM
    assert model.config._attn_implementation == "sdpa"


def test_missing_tensor_is_rejected(llama_copy):
    path = llama_copy / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(InputError, match="would be random"):
        load_model(llama_copy, CAUSAL_LM)


def test_missing_tokenizer_is_rejected(llama_copy):
    for path in llama_copy.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        TextTokenizer(llama_copy)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_model_on_a_gpu_requests_no_kernel_from_the_hub(text_model, monkeypatch, family):
    model = load_model(text_model(family), CAUSAL_LM)
    requests = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels._kernels_kernelize", lambda *_, **options: requests.append(options)
    )
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    model.train().eval()
    assert requests == []


def test_shards_are_found_through_their_index(llama_copy):
    shard_name = "model.safetensors-00001-of-00001.safetensors"
    shard_path = (llama_copy / "model.safetensors").rename(llama_copy / shard_name)
    write_shard_index(llama_copy, load_file(shard_path), shard_name)
    assert {shard_name, "model.safetensors.index.json"} < list_text_model_files(llama_copy).keys()
    assert type(load_model(llama_copy, CAUSAL_LM)) is transformers.LlamaForCausalLM


def test_safetensors_index_that_names_a_pickle_is_rejected(llama_copy):
    shard_path = (llama_copy / "model.safetensors").rename(llama_copy / "model-00001-of-00001.safetensors")
    weights = load_file(shard_path)
    torch.save(weights, llama_copy / "other.bin")
    write_shard_index(llama_copy, weights, "other.bin")
    with pytest.raises(InputError, match="not safetensors"):
        load_model(llama_copy, CAUSAL_LM)


def test_unmerged_peft_adapter_is_rejected(llama_copy):
    (llama_copy / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds a peft adapter"):
        list_text_model_files(llama_copy)
