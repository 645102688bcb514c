"""The values of a Pantagruel config.json that Panurge implements. Defaults are those of the authors' code."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from panurge_models.errors import InputError

_CONV_TERM = re.compile(r"\[\((\d+),(\d+),(\d+)\)\](?:\*(\d{1,2}))?")


class AudioConfig(BaseModel):
    prenet_depth: int = 4
    prenet_dropout: float = 0.0
    feature_encoder_spec: list[tuple[int, int, int]] = [(512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2]
    """The channels, kernel size and stride of each convolution."""
    local_grad_mult: float = 1.0
    conv_pos_depth: int = 5
    conv_pos_width: int = 95
    conv_pos_groups: int = 16
    use_alibi_encoder: bool = False
    num_alibi_heads: int = 12
    learned_alibi_scale: bool = False
    learned_alibi_scale_per_head: bool = False
    extractor_mode: Literal["layer_norm"] = "layer_norm"
    conv_pos_pre_ln: Literal[False] = False
    num_extra_tokens: Literal[0] = 0
    learned_alibi: Literal[False] = False
    learned_alibi_scale_per_layer: Literal[False] = False
    start_drop_path_rate: Literal[0] = 0
    end_drop_path_rate: Literal[0] = 0

    @field_validator("feature_encoder_spec", mode="before")
    @classmethod
    def _parse_convolutions(cls, expression: object) -> list[tuple[int, ...]]:
        """Parse what the authors' code evaluates as Python."""
        layers = []
        for term in "".join(str(expression).split()).split("+"):
            if not (match := _CONV_TERM.fullmatch(term)):
                raise ValueError("expected a sum of terms such as [(512, 3, 2)] * 4")
            layers += [tuple(map(int, match.groups()[:3]))] * int(match[4] or 1)
        return layers


class _Modalities(BaseModel):
    audio: AudioConfig


class PantagruelConfig(BaseModel):
    """`hidden_size` and `num_hidden_layers` are not read: they can hold the defaults of another size."""

    modalities: _Modalities
    embed_dim: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    norm_eps: float = 1e-5
    encoder_dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.0
    post_mlp_drop: float = 0.1
    dropout_input: float = 0.0
    supported_modality: Literal["AUDIO"] = "AUDIO"
    layer_norm_first: Literal[False] = False
    norm_affine: Literal[True] = True
    start_drop_path_rate: Literal[0] = 0
    end_drop_path_rate: Literal[0] = 0

    @model_validator(mode="after")
    def _check_alibi_heads(self) -> Self:
        audio = self.modalities.audio
        if audio.use_alibi_encoder and audio.num_alibi_heads != self.num_heads:
            raise ValueError(f"num_alibi_heads is {audio.num_alibi_heads}, but num_heads is {self.num_heads}")
        return self


def parse_config(fields: dict[str, Any]) -> PantagruelConfig:
    try:
        return PantagruelConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if not key:
            setting = ""
        elif problem["type"] == "missing":
            setting = f"{key}: "
        else:
            setting = f"{key} = {problem['input']!r}: "
        cause = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"Panurge does not implement this Pantagruel config.json: {setting}{cause}.") from error
