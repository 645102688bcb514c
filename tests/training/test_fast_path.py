"""Checks the GPU path's operator count, synchronizations and recompilations, without a GPU.

Fake tensors have shapes and no values, so any read of a value on the host, which is a synchronization, raises.
Autograd needs a driver even for fake CUDA tensors, so backward passes run the GPU's kernels on fake CPU tensors.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from panurge_models import transformer
from panurge_models.encoders.loading import get_encoder_class
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.masking import FractionMasks
from panurge_models.model import SpeechModel
from panurge_models.ops import attention, kernels, packed_batch, pointwise
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.packed_batch import CPU, PackedBatch, SequenceLayout
from panurge_models.settings import DecodeSettings
from panurge_models.translator.ctc_prefix_scorer import CtcPrefixScorer
from panurge_models.translator.layers import AdapterLayer
from panurge_models.writing.beam_search import _SearchState
from tests.support import faults
from tests.support.corpora import sample_segment_lengths
from tests.support.models import build_translator, make_texts
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

GPU = torch.device("cuda:0")
ALIBI_OPTIONS = dict.fromkeys(["use_alibi_encoder", "learned_alibi_scale", "learned_alibi_scale_per_head"], True)


def build_config(family, depth):
    if family == "pantagruel":
        audio = {"prenet_depth": depth // 3, "num_alibi_heads": 16, "prenet_dropout": 0.1, **ALIBI_OPTIONS}
        sizes = {"embed_dim": 1024, "num_heads": 16, "depth": depth - depth // 3}
        return {"model_type": "pantagruel_uni", "modalities": {"audio": audio}, **sizes}
    sizes = {"hidden_size": 1024, "num_hidden_layers": depth, "num_attention_heads": 16, "intermediate_size": 4096}
    return transformers.Wav2Vec2Config(**sizes, do_stable_layer_norm=True, feat_extract_norm="layer").to_dict()


@pytest.fixture
def fake_gpu(on_a_cpu, monkeypatch):
    """Return a context manager within which tensors are fake, and kernels are those of a recent GPU in bf16."""
    select_kernel = attention.select_attention_kernel
    monkeypatch.setattr(attention, "is_ampere_or_newer", lambda _: True)
    monkeypatch.setattr(attention, "supports_triton", lambda _: True)
    monkeypatch.setattr(packed_batch, "pin_for_device", lambda values, _: values)
    monkeypatch.setattr(
        attention,
        "select_attention_kernel",
        lambda layout, *args: select_kernel(SequenceLayout([1], GPU, layout.kernels), *args),
    )
    for module in (transformer, pointwise):
        monkeypatch.setattr(module, "apply_dropout", apply_gpu_dropout)

    @contextmanager
    def simulate_gpu():
        with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", torch.bfloat16):
            torch.set_autocast_dtype("cuda", torch.bfloat16)
            torch.set_autocast_enabled("cuda", True)  # torch.autocast would disable itself
            try:
                yield
            finally:
                torch.set_autocast_enabled("cuda", False)

    return simulate_gpu


def apply_gpu_dropout(values, probability):
    return torch.native_dropout(values, probability, True)[0] if probability else values


def build_model(family, depth, decoder_layers):
    """Return the main job's model on the meta device."""
    config = build_config(family, depth)
    encoder_class = get_encoder_class(family, config)
    identity = {"name": family, "hub_id": None, "revision": "", "preprocessor": {}}
    spec = EncoderSpec(**encoder_class.geometry(config).model_dump(), **identity, config=config, layers=[depth])
    with torch.device("meta"):
        encoder = encoder_class(spec, Path())
        head = build_translator(spec, 1000, decoder={"layers": decoder_layers})
    encoder.get_convolutions()[0].requires_grad_(False)
    return SpeechModel(spec, encoder, head).train()


def replace_with_fake_tensors(model, device=CPU):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            values = torch.empty(parameter.shape, device=device)
            setattr(module, name, torch.nn.Parameter(values, parameter.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, device=device))
    return model


def run_pass(model, sample_counts, kernel_mode, device=CPU):
    """Run a forward and backward pass from cached convolutions."""
    layout = SequenceLayout(model.spec.frames(sample_counts), device, kernel_mode)
    features = PackedBatch(torch.empty(layout.row_count, 512, device=device, dtype=torch.bfloat16), layout)
    masks = FractionMasks([(index,) for index in range(len(sample_counts))], 0.05, 0.2, 0.0)
    loss, _ = model(features, make_texts(layout.lengths // 10 + 1), masks, 0.1)
    if device == CPU:
        loss.backward()
    return layout


class OperatorLog(TorchDispatchMode):
    """Counts the operators that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.matmul_row_counts = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator.namespace != "prim":
            self.counts[operator.__name__] += 1
        if operator is torch.ops.aten.addmm.default:
            self.matmul_row_counts.add(len(args[1]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("family", "kernel"), [("wav2vec2", "_flash_attention_forward.default"), ("pantagruel", "biased_attention.default")]
)
def test_batch_of_64_is_one_pass_of_few_operators_without_padding_or_synchronization(
    fake_gpu, family, kernel, record_property
):
    model = build_model(family, 24, 6)
    with fake_gpu():
        replace_with_fake_tensors(model)
        with OperatorLog() as log:
            layout = run_pass(model, sample_segment_lengths(64), Kernels.FAST)
    record_property("operators", log.counts.total())
    # The norm, clipping and Adam add about 20, each over all parameters.
    assert log.counts.total() <= 3450
    assert log.counts[kernel] >= 24
    assert log.matmul_row_counts == {layout.row_count, int((layout.lengths // 10 + 2).sum())}


@pytest.mark.parametrize("family", ["wav2vec2", "pantagruel"])
def test_forward_pass_traces_on_fake_cuda_tensors(fake_gpu, family):
    model = build_model(family, 2, 1)
    with fake_gpu(), OperatorLog() as log:
        run_pass(replace_with_fake_tensors(model, GPU), sample_segment_lengths(8), Kernels.FAST, GPU)
    assert log.counts["_flash_attention_forward.default"] == (4 if family == "wav2vec2" else 2)


@pytest.mark.parametrize("family", ["wav2vec2", "pantagruel"])
def test_fifty_batches_of_different_lengths_recompile_nothing(fake_gpu, monkeypatch, family):
    counter = CompileCounterWithBackend("aot_eager")
    compile_function = partial(torch.compile, backend=counter)
    monkeypatch.setattr(torch, "compile", lambda function, options, **kwargs: compile_function(function, **kwargs))
    kernels._compile_function.cache_clear()
    model = build_model(family, 2, 2)
    counts = []
    with fake_gpu():
        replace_with_fake_tensors(model)
        for index, sample_counts in enumerate(sample_segment_lengths(50 * 64).reshape(50, 64)):
            run_pass(model, sample_counts[: 64 - index], Kernels.COMPILED)
            counts.append(counter.frame_count)
    kernels._compile_function.cache_clear()
    assert counts == [2] * 50, "one encoder block and one decoder block"


def test_step_of_beam_search_reads_no_value(fake_gpu):
    model = build_model("wav2vec2", 1, 2).eval()
    with fake_gpu(), torch.no_grad():
        replace_with_fake_tensors(model, GPU)
        layout = SequenceLayout([40, 7, 300], GPU)
        states = torch.empty(layout.row_count, 1, 1024, device=GPU)
        with model.head.stepping(states, layout, DecodeSettings(beam_size=5)) as stepper:
            stepper.reserve(8)
            state = _SearchState([30, 9, 50], 5, model.head.end, 1.0, stepper.log_probabilities(None))
            with OperatorLog() as log:
                stepper.keep(state.parent_rows.flatten(), None)
                state.advance(stepper.log_probabilities(state.last_tokens.flatten()))
    assert stepper.supports_cuda_graph
    assert log.counts["_flash_attention_forward.default"] == 2


def test_compiled_block_gives_the_values_and_gradients_of_the_eager_one(on_a_cpu):
    torch.manual_seed(0)
    block = AdapterLayer(16, 2, 0.0)
    hidden = torch.randn(12, 16, requires_grad=True)
    layout = SequenceLayout([7, 5])
    plan = attention.plan_attention(layout, 8)
    results = []
    for run_block in (transformer.run_block, kernels._compile_function(transformer.run_block)):
        output = run_block(hidden, block.get_weights(), block.get_config(), transformer.PackedContext(plan))
        results.append((output, torch.autograd.grad(output.sin().sum(), [hidden, *block.parameters()])))
    torch.testing.assert_close(*results)


def test_update_reads_from_the_device_once(on_a_cpu, tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"model.dropout": 0.0, "cluster.micro_batch_seconds": None})
    job.run(worker_setup=faults.log_synchronizations(tmp_path / "counts"))
    assert (tmp_path / "counts").read_text().split() == ["1"] * 4


@pytest.mark.parametrize("zero_stage", [1, 2])
def test_sharded_parameters_are_aligned_for_compiled_blocks(tmp_path, corpus, encoder, zero_stage):
    job = LocalJob(tmp_path, corpus, {"model.encoder": encoder(), "model.encoder_layer": "all", "train.max_updates": 1})
    assert job.run(worker_count=2, zero_stage=zero_stage, worker_setup=faults.check_parameter_alignment()) == [0, 0]


def test_joint_decoding_keeps_rare_tokens_in_fp16():
    logits = 10 * torch.randn(1, 6, 50, generator=torch.Generator().manual_seed(0))
    expected = CtcPrefixScorer(logits, torch.tensor([6]), 0, 2).log_probabilities(None)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(CtcPrefixScorer(logits, torch.tensor([6]), 0, 2).log_probabilities(None), expected)
