"""Kernel modes, device capabilities, and the wrappers around `torch.compile` and CUDA graphs."""

import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from panurge_models.encoders.spec import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# All blocks share one code object, and each block configuration and gradient mode is one compilation of it.
_MAX_COMPILATIONS = 64
_capture_state = threading.local()


class Kernels(Enum):
    REFERENCE = "reference"
    """Public PyTorch operators only."""
    FAST = "fast"
    """The fastest kernel for the device, launched eagerly."""
    COMPILED = "compiled"
    """As FAST, with each repeated block compiled."""


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Run arithmetic in `precision`. Weights and gradients stay in fp32."""
    half_dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, half_dtype, enabled=precision != "fp32")


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of matrix products under the current autocast state."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def is_asynchronous(device: torch.device) -> bool:
    """Return whether `device` runs queued kernels while the host goes on."""
    return device.type == "cuda"


@cache
def is_ampere_or_newer(device: torch.device) -> bool:
    """Return whether `device` has the native bf16 that FlashAttention and Triton require."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether Triton kernels can run on `device`. Triton builds its launchers with a C compiler."""
    has_compiler = bool(shutil.which("gcc") or shutil.which("clang"))
    return is_ampere_or_newer(device) and has_compiler and find_spec("triton") is not None


@contextmanager
def restrict_cudnn() -> Iterator[None]:
    """Keep attention off cuDNN, which builds a plan for each new shape, and fp32 convolutions off TF32."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def round_up_size(size: int, sizes_per_octave: int = 8) -> int:
    """Round `size` up to a geometric series, so that few shapes need a cuDNN plan, a cuFFT plan or a CUDA graph."""
    step = max(1, (1 << max(0, size.bit_length() - 1)) // sizes_per_octave)
    return -(-size // step) * step


@cache
def _compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_COMPILATIONS)
    # Without this option, a batch on the other side of a size threshold recompiles.
    options: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)


def call_compiled(function: Callable[..., Tensor], dynamic_tensors: Iterable[Tensor], *arguments: Any) -> Tensor:
    """Call the compiled `function`. Only dimension 0 of `dynamic_tensors` may vary without a recompilation."""
    for tensor in dynamic_tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compile_function(function)(*arguments)


def get_available_bytes(device: torch.device) -> float:
    """Return the GPU memory that new tensors of this process can take."""
    return _get_unreserved_bytes(device) + _get_cached_bytes(device)


def _get_unreserved_bytes(device: torch.device) -> float:
    """Return the GPU memory that this process may still take, beyond what its allocator has reserved."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    limit_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(device)
    return min(free_bytes, limit_bytes - torch.cuda.memory_reserved(device))


def _get_cached_bytes(device: torch.device) -> int:
    """Return the GPU memory that the allocator has reserved and no tensor uses."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def capture_cuda_graph(function: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Record the kernels of `function` without running them.

    All graphs of a thread share one memory pool, so `function` must write its results to tensors that already exist.
    """
    stream, previous = vars(_capture_state).get(str(device)) or (torch.cuda.Stream(device), None)
    # A capture can neither use nor free the allocator's cache, which the eager call before it filled.
    if _get_unreserved_bytes(device) < _get_cached_bytes(device):
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would synchronize and empty the allocator's cache at each capture.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # The first capture creates the generator's graph state, which later ones outside inference mode must update.
        with torch.inference_mode(False):
            graph.capture_begin(previous.pool() if previous else None, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    # The pool lives only as long as one of its graphs.
    vars(_capture_state)[str(device)] = stream, graph
    return graph


def release_cuda_graph_pool() -> None:
    """Let the allocator free this thread's graph memory, once the graphs in use are deleted."""
    vars(_capture_state).clear()
