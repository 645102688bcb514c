import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from panurge_models.errors import InputError
from panurge_models.pretrained.hub import download_snapshot
from tests.support.encoders import FAMILIES, encode_clips, load_test_encoder, make_noise


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_tensor_is_an_error(encoder, tmp_path, family):
    directory = shutil.copytree(encoder(family), tmp_path / family)
    tensors = load_file(directory / "model.safetensors")
    layer_tensor_names = [name for name in tensors if "layers.1." in name or "blocks.0." in name]
    del tensors[next(name for name in layer_tensor_names if "decoder" not in name)]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 of the encoder's tensors|do not fit"):
        load_test_encoder(directory)


def test_weights_of_another_size_are_an_error(encoder, tmp_path):
    directory = shutil.copytree(encoder(), tmp_path / "other")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    with pytest.raises(InputError, match="do not fit its config"):
        load_test_encoder(directory)


def test_pickled_checkpoint_loads_with_legacy_weight_norm_names(encoder, tmp_path):
    directory = shutil.copytree(encoder("xls-r"), tmp_path / "old")
    tensors = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in load_file(directory / "model.safetensors").items()
    }
    assert any(name.endswith("weight_g") for name in tensors)
    torch.save(tensors, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert torch.equal(
        encode_clips(load_test_encoder(directory), make_noise(1))[0],
        encode_clips(load_test_encoder(encoder("xls-r")), make_noise(1))[0],
    )


def test_a_checkpoint_that_holds_code_is_not_run(encoder, tmp_path):
    class ExecutablePickle:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    directory = shutil.copytree(encoder(), tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": ExecutablePickle()}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        load_test_encoder(directory)
    assert not (tmp_path / "ran").exists()


def test_pantagruel_loads_from_the_symlinks_of_a_hub_cache(encoder, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "0123abc").mkdir()
    for index, path in enumerate(encoder("pantagruel").iterdir()):
        (tmp_path / "0123abc" / path.name).symlink_to(shutil.copy(path, tmp_path / "blobs" / str(index)))
    assert encode_clips(load_test_encoder(tmp_path / "0123abc"), make_noise(1))[0].shape == (49, 1, 24)


def test_layer_above_the_top_is_rejected(encoder):
    with pytest.raises(InputError, match="goes from 0 to 2") as caught:
        load_test_encoder(encoder(), 3)
    assert caught.value.key == "model.encoder_layer"


@pytest.mark.parametrize("file_name", ["config.json", "preprocessor_config.json"])
def test_config_that_is_not_a_json_object_is_rejected(encoder, tmp_path, file_name):
    directory = shutil.copytree(encoder(), tmp_path / "encoder")
    (directory / file_name).write_text('["wav2vec2"]')
    with pytest.raises(InputError, match=f"{file_name} must hold a JSON object"):
        load_test_encoder(directory)


@pytest.mark.slow
def test_whisper_builds_no_layer_above_the_one_used():
    """Published Whisper configs give the depth under two keys."""
    assert len(load_test_encoder(download_snapshot("openai/whisper-tiny", None), 1).get_layers()) == 1
