"""Joins a worker to its trial's process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

# A collective may wait for another host to fill its cache, or for rank 0 to finish an upload.
COLLECTIVE_TIMEOUT = timedelta(hours=4)


def join_process_group(
    device: torch.device, rendezvous_url: str, rank: int, world_size: int, timeout: timedelta = COLLECTIVE_TIMEOUT
) -> None:
    """Bind the calling thread to `device`, then create the default process group: NCCL on a GPU, else Gloo."""
    # DeepSpeed, and NCCL since torch 2.16, use LOCAL_RANK as the device index. Ray's value can be another worker's
    # GPU, because Ray sorts CUDA_VISIBLE_DEVICES as strings.
    os.environ.update(
        DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0), RANK=str(rank), WORLD_SIZE=str(world_size)
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # As Ray Train sets it: abort the communicator and the process when a collective fails or times out.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous_url, timeout, rank=rank, world_size=world_size)
