"""Faults, stubs and instrumentation for a worker process. Each call returns a `worker_setup` for `LocalJob.run`."""

import errno
import itertools
import os
import shutil
import time
import warnings
from contextlib import nullcontext
from functools import partial, wraps

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from panurge.results.history import DevEvaluation
from panurge.results.leases import acquire_lease, get_driver_key, read_driver
from panurge.storage.base import StoreError
from panurge.storage.local import DirectoryStore
from panurge.storage.s3 import S3Store
from panurge.training import evaluation, heartbeat, loop, phase_setup
from panurge.training.checkpointing import checkpoints
from panurge.training.checkpointing.async_saver import AsyncCheckpointSaver
from panurge.training.dataloading.feature_sources import OnTheFlyFeatureSource
from panurge.training.dataloading.state_cache import CachedStates
from panurge.training.model_factory import ModelFactory
from panurge.training.optim import engine as engine_module
from panurge.training.optim.cuda_graphs import GraphedPass
from panurge.training.optim.engine import Engine
from panurge_models.model import Head, SpeechModel
from panurge_models.ops.attention import AttentionPlan
from tests.support.trials import KILLED_EXIT_CODE

# The start of the warning of `torch.cuda.set_sync_debug_mode`.
_SYNCHRONIZATION_WARNING = "called a synchronizing"


def make_worker_setup(install):
    """Decorate `install` so that calling it returns a picklable function, which runs it later in a worker."""

    @wraps(install)
    def bind_arguments(*args):
        return partial(_install, bind_arguments, args)

    return bind_arguments


def _install(decorated, args):
    # Pickle finds a function by name, and that name refers to the decorated function.
    decorated.__wrapped__(*args)


def _call_before_each_update(action):
    """Call `action(engine, update, batches)` before each update."""
    run_update = Engine.run_update

    def act_and_run_update(engine, update, batches, *args):
        engine._queues_next_passes = False  # otherwise the passes would run before `action`
        action(engine, update, batches)
        return run_update(engine, update, batches, *args)

    Engine.run_update = act_and_run_update


def _call_before_update(target_update, action):
    """Call `action(saver)` before `target_update`. The saver gives access to the trial's context."""
    savers = _capture_savers()

    def act_at_target(engine, update, batches):
        if update == target_update:
            action(savers[-1])

    _call_before_each_update(act_at_target)


def _capture_savers():
    """Return a list that receives each `AsyncCheckpointSaver` that is created."""
    savers = []
    initialize = AsyncCheckpointSaver.__init__

    def capture_and_initialize(saver, context):
        savers.append(saver)
        initialize(saver, context)

    AsyncCheckpointSaver.__init__ = capture_and_initialize
    return savers


def _add_delay(function, seconds):
    def sleep_and_call(*args):
        time.sleep(seconds)
        return function(*args)

    return sleep_and_call


def _is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def _append_text(path, text):
    with path.open("a") as file:
        file.write(text)


@make_worker_setup
def combine_faults(*worker_setups):
    for worker_setup in worker_setups:
        worker_setup()


# Process failures and stop requests


@make_worker_setup
def kill_before_update(target_update):
    """Kill the workers before `target_update`, once any checkpoint upload in flight is complete."""

    def flush_and_exit(saver):
        saver.flush()
        os._exit(KILLED_EXIT_CODE)

    _call_before_update(target_update, flush_and_exit)


@make_worker_setup
def kill_during_upload(key_suffix):
    """Kill the worker once S3 has the first part of the file whose key ends with `key_suffix`."""
    upload = S3Store.upload

    def upload_or_exit(store, path, key, *args):
        if not key.endswith(key_suffix):
            return upload(store, path, key, *args)
        location = {"Bucket": store.bucket, "Key": store.prefix + key}
        upload_id = store.client.create_multipart_upload(**location)["UploadId"]
        store.client.upload_part(**location, UploadId=upload_id, PartNumber=1, Body=path.read_bytes()[:99])
        time.sleep(0.5)  # for the checkpoint's other files, which are uploaded concurrently
        os._exit(KILLED_EXIT_CODE)

    S3Store.upload = upload_or_exit


@make_worker_setup
def raise_at_update(target_update, error):
    def raise_error(_saver):
        raise error

    _call_before_update(target_update, raise_error)


@make_worker_setup
def exhaust_memory_after_update(last_good_update, max_batch_seconds, log_path):
    """Make the last rank run out of memory after `last_good_update`, while micro-batches exceed `max_batch_seconds`.

    The update and the id of each utterance that a rank trains on are appended to `log_path`.
    """
    savers = _capture_savers()

    def fail_or_log(engine, update, batches):
        is_too_large = savers[-1].context.record.micro_batch_seconds > max_batch_seconds
        if update > last_good_update and is_too_large and _is_last_rank():
            time.sleep(0.3)  # for the last upload
            torch.empty(1 << 60, dtype=torch.uint8)
        lines = [f"{update} {row.id}\n" for batch in batches if batch.weight for row in batch.texts]
        _append_text(log_path, "".join(lines))

    _call_before_each_update(fail_or_log)


@make_worker_setup
def request_stop_at_update(target_update):
    def request_stop(saver):
        reporter = saver.context.reporter
        if not reporter.is_rank_zero:
            return
        driver = read_driver(reporter.store, reporter.lease.driver_id).model_copy(update={"is_stopping": True})
        # The driver's own heartbeat may overwrite the request, so it is repeated until the worker has seen it.
        while not reporter.is_stop_requested:
            reporter.store.write(get_driver_key(driver.id), driver.to_bytes())
            time.sleep(0.02)

    heartbeat._HEARTBEAT_SECONDS = 0.02
    _call_before_update(target_update, request_stop)


@make_worker_setup
def take_over_lease_at_update(target_update):
    def take_over_lease(saver):
        saver.flush()
        lease = saver.context.reporter.lease
        with acquire_lease(saver.context.store, lease.trial_id, lease.driver_id):
            pass

    _call_before_update(target_update, take_over_lease)


# Storage failures and delays


@make_worker_setup
def fail_store_writes_at_update(target_update):
    write = DirectoryStore.write

    def fail_write(*_):
        raise StoreError("down")

    def switch_writes(engine, update, batches):
        DirectoryStore.write = fail_write if update == target_update else write
        time.sleep(0.1)  # for several heartbeats

    heartbeat._HEARTBEAT_SECONDS = 0.01
    _call_before_each_update(switch_writes)


@make_worker_setup
def fill_disk_at_update(target_update, disk):
    """From `target_update` on, fail checkpoint writes with ENOSPC. `disk` is "node" or "store"."""
    copy_file_object = shutil.copyfileobj

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def copy_unless_file(source, *args):
        # Records are copied from memory, and are small enough to fit.
        if hasattr(source, "name"):
            raise_disk_full()
        return copy_file_object(source, *args)

    def fill_disk(saver):
        saver.flush()
        if disk == "node":
            checkpoints.save_file = raise_disk_full
        else:
            shutil.copyfileobj = copy_unless_file

    _call_before_update(target_update, fill_disk)


@make_worker_setup
def delay_rank(rank):
    if dist.get_rank() == rank:
        _call_before_each_update(lambda *_: time.sleep(0.3))
    else:
        _call_before_each_update(lambda *_: None)  # so that no rank queues its passes ahead


@make_worker_setup
def delay_uploads(seconds):
    DirectoryStore.upload = _add_delay(DirectoryStore.upload, seconds)


@make_worker_setup
def delay_cache_reads(seconds):
    CachedStates.read = _add_delay(CachedStates.read, seconds)


# Numerical faults


@make_worker_setup
def inject_nan_at_updates(updates):
    """Fill the last rank's first micro-batch with NaN in each of `updates`."""

    def corrupt_inputs(engine, update, batches):
        if update in updates and _is_last_rank():
            batches[0].inputs.values.fill_(float("nan"))

    _call_before_each_update(corrupt_inputs)


@make_worker_setup
def inject_loss_spike_at_updates(updates):
    """Multiply the last rank's loss by 1000 in each of `updates`."""
    forward = SpeechModel.forward
    factor = 1

    def compute_scaled_loss(*args):
        loss, count = forward(*args)
        return loss * factor, count

    def set_factor(engine, update, batches):
        nonlocal factor
        factor = 1000 if update in updates and _is_last_rank() else 1

    SpeechModel.forward = compute_scaled_loss
    _call_before_each_update(set_factor)


@make_worker_setup
def zero_head_weights_at_update(target_update):
    """Zero the head's matrices. This needs ZeRO stage 0, which keeps no other copy of them."""

    def zero_matrices(engine, update, batches):
        if update == target_update:
            for parameter in engine.model.head.parameters():
                if parameter.ndim > 1:
                    parameter.data.zero_()

    _call_before_each_update(zero_matrices)


@make_worker_setup
def corrupt_fused_attention():
    attend = AttentionPlan.attend
    AttentionPlan.attend = lambda plan, *tensors: attend(plan, *tensors) * (1 if plan.groups else -1)


# Stubs for decoding and evaluation


@make_worker_setup
def stub_dev_scores(scores_by_update, metric="bleu"):
    def append_score(context, engine, dev_source, history, is_full_evaluation):
        if is_full_evaluation:
            scores = {metric: scores_by_update[history.update], "chrf": 0}
            history.evaluations.append(DevEvaluation(update=history.update, scores=scores, degenerate=False))

    loop.evaluate_dev = append_score


@make_worker_setup
def decode_frame_counts():
    """Make each hypothesis the number of frames of its utterance."""
    Head.decode = lambda head, states, frames, passes: [[str(length)] for length in frames.tolist()]


@make_worker_setup
def decode_constant_text():
    evaluation.decode_split = lambda model, source, *_, **__: {"": ["one two"] * len(source.split.rows)}


# The cache of encoder states


@make_worker_setup
def disable_state_cache(*ranks):
    """Make `ranks` find no disk space for encoder states."""
    if dist.get_rank() in ranks:
        CachedStates.reserve_disk_space = lambda *_: False


@make_worker_setup
def forbid_encoder_loading():
    del ModelFactory.load_encoder


@make_worker_setup
def forbid_frozen_encoding():
    OnTheFlyFeatureSource.load = None


@make_worker_setup
def forbid_main_encoder():
    """Fail if the main encoder runs on anything but the silent input that measures the size of a frame."""
    load = OnTheFlyFeatureSource.load

    def load_silence_only(source, inputs, *args):
        assert len(inputs.layout) == 1, "the main encoder ran"
        assert not inputs.values.any(), "the main encoder ran"
        return load(source, inputs, *args)

    OnTheFlyFeatureSource.load = load_silence_only


# Instrumentation and configuration


@make_worker_setup
def compile_short_phases():
    """On a GPU, make a test's few updates use compilation and CUDA graphs, as a long job does."""
    phase_setup.MIN_COMPILED_UPDATES = 0


@make_worker_setup
def log_graph_replays(log_path):
    """Append a character to `log_path` for each pass that replays a CUDA graph."""
    run_forward_backward = GraphedPass.run_forward_backward

    def log_and_run(graphs, batch, loss_scale):
        _append_text(log_path, "x" if batch.graph_inputs.shape in graphs._graphs else "")
        return run_forward_backward(graphs, batch, loss_scale)

    GraphedPass.run_forward_backward = log_and_run


class _WarnOnHostRead(TorchFunctionMode):
    """Warns of each call that would make the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"):
            warnings.warn(_SYNCHRONIZATION_WARNING, stacklevel=1)
        return function(*args, **(kwargs or {}))


@make_worker_setup
def log_synchronizations(log_path):
    """Append to `log_path` how often each update waited for the GPU or, on a CPU, would have."""
    run_update = Engine.run_update
    synchronize_event = torch.cuda.Event.synchronize

    def run_and_count(engine, *args):
        is_gpu = engine.device.type == "cuda"
        with warnings.catch_warnings(record=True) as caught, nullcontext() if is_gpu else _WarnOnHostRead():
            warnings.simplefilter("always")
            if is_gpu:
                torch.cuda.set_sync_debug_mode("warn")
            result = run_update(engine, *args)
        count = sum(_SYNCHRONIZATION_WARNING in str(warning.message) for warning in caught)
        _append_text(log_path, f"{count}\n")
        return result

    def warn_and_synchronize(event):
        warnings.warn(_SYNCHRONIZATION_WARNING, stacklevel=1)
        synchronize_event(event)

    Engine.run_update = run_and_count
    torch.cuda.Event.synchronize = warn_and_synchronize


@make_worker_setup
def log_prequeued_passes(log_path, is_asynchronous):
    """Append 1 to `log_path` for each update whose passes the previous update queued, and 0 for each other.

    The device is treated as asynchronous or not, as `is_asynchronous` says. The input of update 3 is NaN.
    """
    engine_module.is_asynchronous = lambda _: is_asynchronous
    run_update = Engine.run_update
    run_passes = Engine._run_passes
    update_numbers = itertools.count(1)

    def log_and_run_update(engine, *args):
        _append_text(log_path, "0" if engine._next_pass_totals is None else "1")
        return run_update(engine, *args)

    def corrupt_and_run_passes(engine, batches, *args):
        if next(update_numbers) == 3:
            batches[0].inputs.values.fill_(float("nan"))
        return run_passes(engine, batches, *args)

    Engine.run_update = log_and_run_update
    Engine._run_passes = corrupt_and_run_passes


@make_worker_setup
def check_parameter_alignment():
    def check_alignment(engine, update, batches):
        misaligned_names = [name for name, parameter in engine.model.named_parameters() if parameter.data_ptr() % 16]
        assert not misaligned_names

    _call_before_each_update(check_alignment)


@make_worker_setup
def use_hub_cache(cache_directory):
    """Point the Hub client at `cache_directory`. It read its environment in the fork server, before the test began."""
    from huggingface_hub import constants

    constants.HF_HUB_CACHE = str(cache_directory)
    constants.HF_HUB_OFFLINE = True
