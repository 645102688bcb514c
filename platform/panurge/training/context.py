"""The state that a worker keeps for a whole trial: its splits, store, initial weights and collective calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor

from panurge.data.shards.dataset import Mix, PreparedSplit
from panurge.data.shards.input_cache import fetch_input
from panurge.results.records import read_trial
from panurge.results.schemas import TrialRecord
from panurge.results.store_keys import get_vocabulary_prefix
from panurge.storage.base import Store, StoreError
from panurge.storage.cache_eviction import open_scratch_directory
from panurge.storage.manifest import download_verified, list_files, read_manifest
from panurge.training.checkpointing.checkpoints import CheckpointStore, load_model_weights
from panurge.training.dataloading.cache_policy import CachedStage
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource
from panurge.training.dataloading.state_cache import CachedStates
from panurge.training.devices import all_gather_objects
from panurge.training.heartbeat import TrialReporter
from panurge.training.model_factory import ModelFactory
from panurge.training.optim.model_setup import prepare_for_training
from panurge.training.optim.zero_state import create_deepspeed_group
from panurge.training.timer import ActivityTimer
from panurge.training.trial_spec import TrialSpec
from panurge_models.encoders.base import Encoder
from panurge_models.encoders.spec import Precision
from panurge_models.inference.model import read_weights
from panurge_models.kinds import KINDS
from panurge_models.model import SpeechModel, select_encoder_weights, select_head_weights
from panurge_models.ops.kernels import Kernels
from panurge_models.pretrained.model_files import WEIGHTS_FILE


class TrainingContext:
    """One worker's view of a trial. Constructing it is a collective call."""

    def __init__(self, spec: TrialSpec, device: torch.device, reporter: TrialReporter) -> None:
        self.spec = spec
        self.device = device
        self.reporter = reporter
        self.store = reporter.store
        self.purpose = spec.model.purpose
        self.checkpoints = CheckpointStore(self.store, spec.trial_id)
        self.timer = ActivityTimer(device, reporter.record.pace)
        self.is_rank_zero = dist.get_rank() == 0
        self.eager_kernels = Kernels.REFERENCE if spec.cluster.kernels == "reference" else Kernels.FAST
        create_deepspeed_group()
        self.splits = _open_splits(self.store, spec.splits)
        vocabulary = _read_vocabulary(self.store, spec.trial_id)
        self._factory = ModelFactory(spec.model, spec.encoder, spec.parts, vocabulary, self.store)

    @property
    def record(self) -> TrialRecord:
        return self.reporter.record

    def broadcast_from_rank_zero[Value](self, value: Value) -> Value:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if dist.get_world_size() > 1:
            with self.timer.measure("communication"):
                dist.broadcast_object_list(values, 0)
        return values[0]

    def wait_for_all_ranks(self) -> None:
        # Without `device_ids`, NCCL can pick another worker's GPU when hosts have unequal GPU counts.
        dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)

    @cached_property
    def inherited_weights(self) -> dict[str, Tensor]:
        """The initial weights that come from the previous stage or from `model.init_from`. Empty if neither is set."""
        if self.record.follows:
            return load_model_weights(self.store, self._read_previous_stage())
        if not self.record.starts_from:
            return {}
        kind = KINDS[self.spec.start_kind or self.spec.model.kind]
        weights = read_weights(fetch_input(self.store, self.record.starts_from), kind)
        if self.spec.encoder.hub_id:
            return weights
        # Without a Hub id, the initial model's encoder is itself loaded as the pretrained encoder.
        return {name: tensor for name, tensor in weights.items() if name.startswith("head.")}

    def build_model(self, with_encoder: bool, weights: dict[str, Tensor] | None) -> SpeechModel:
        """Build the model on the CPU.

        Args:
            with_encoder: False if the encoder is frozen, in which case a feature source runs it.
            weights: A checkpoint's weights, or None for the model as it is before the first update.
        """
        torch.manual_seed(self.spec.seed)
        head = self._factory.build_head()
        if weights is not None:
            head.load_checkpoint_tensors(select_head_weights(weights))
        elif self.spec.start_kind:
            head.initialize_from_other_kind(select_head_weights(self.inherited_weights))
        elif self.inherited_weights:
            head.initialize_from_same_kind(select_head_weights(self.inherited_weights))
        encoder = self._load_encoder(weights or {}) if with_encoder else None
        return SpeechModel(self.spec.encoder, encoder, head)

    def build_validation_model(self, with_encoder: bool, weights: dict[str, Tensor]) -> SpeechModel:
        """Build an unsharded model on the device that decodes exactly as the engine's model does."""
        model = self.build_model(with_encoder, weights)
        # This marks where the frozen layers end, and casts a frozen LLM to the training precision.
        prepare_for_training(model, self.spec.recipe, activation_checkpointing=False)
        return model.to(self.device)

    def build_sources(
        self, precision: Precision, is_frozen: bool, cached_stages: Mapping[str, Sequence[CachedStage]]
    ) -> dict[str, FeatureSource]:
        """Return a source of model inputs for each split in `cached_stages`, filling the node's cache as needed.

        This is a collective call, unless no split has a stage to cache.

        Args:
            precision: The precision in which frozen parts of the encoder run.
            is_frozen: Whether the whole encoder is frozen. The sources then give its output.
            cached_stages: By split name, the candidate stages in order of preference. The first that fits is cached.
        """

        @cache  # the encoder is loaded only if something must be computed
        def get_encoder() -> Encoder:
            encoder = self._load_encoder({}).to(self.device)
            if self.spec.recipe.tune_encoder_layers != "all":
                encoder.tune_top_layers(self.spec.recipe.tune_encoder_layers)
            return encoder

        sources: dict[str, FeatureSource] = {}
        for split_name, stages in cached_stages.items():
            audio = FeatureSource(self.splits[split_name], self.device)
            cached = self._cache_first_fitting_stage(split_name, audio, stages, get_encoder, precision, is_frozen)
            source = cached or audio
            has_encoder_output = cached is not None and cached.live.stage == "encoder"
            if is_frozen and not has_encoder_output:
                source = OnTheFlyFeatureSource(source, get_encoder, precision)
            sources[split_name] = source
        get_encoder.cache_clear()

        if any(cached_stages.values()):
            # A host with a warm cache waits here for a cold one, before it creates an engine.
            with self.timer.measure("encoding"):
                self.wait_for_all_ranks()
        return sources

    def build_scoring_sources(
        self, precision: Precision, is_unfrozen: bool, split_names: Sequence[str]
    ) -> dict[str, FeatureSource]:
        """Return sources for a single pass. Only a frozen encoder's output is cached, since other trials reuse it."""
        stages: list[CachedStage] = [] if is_unfrozen else ["encoder"]
        return self.build_sources(precision, not is_unfrozen, dict.fromkeys(split_names, stages))

    def _cache_first_fitting_stage(
        self,
        split_name: str,
        audio: FeatureSource,
        stages: Sequence[CachedStage],
        get_encoder: Callable[[], Encoder],
        precision: Precision,
        is_frozen: bool,
    ) -> CachedStates | None:
        """Fill the cache for the first of `stages` whose output fits on disk. Returns None if none fits."""
        recipe = self.spec.recipe
        speeds = recipe.augment.speeds if split_name == "train" else [1.0]
        for stage in stages:
            live = OnTheFlyFeatureSource(audio, get_encoder, precision, stage)
            tuned_layer_count = recipe.tune_encoder_layers if stage == "lower layers" else False
            cached = CachedStates(live, self.spec.encoder, speeds, [self._inherited_encoder_digest, tuned_layer_count])
            with self.timer.measure("encoding"):
                fits = cached.reserve_disk_space(self.spec.window_bytes)
                if not is_frozen:
                    # Under ZeRO-3, a rank that runs a frozen stage would deadlock with one that reads it from cache.
                    fits = all(all_gather_objects(fits))
                if fits:
                    cached.fill(self.eager_kernels, partial(self._report_encoding_progress, split_name))
                    return cached
        return None

    def _report_encoding_progress(self, split_name: str, done_count: int, total_count: int) -> None:
        self.reporter.raise_if_stop_requested()
        self.reporter.update_record(activity=f"encoding {split_name} {done_count}/{total_count}")

    def _load_encoder(self, weights: dict[str, Tensor]) -> Encoder:
        encoder = self._factory.load_encoder()
        encoder.load_tuned_weights(self.inherited_weights | weights)
        return encoder

    def _read_previous_stage(self) -> TrialRecord:
        previous = read_trial(self.store, self.record.follows or "")
        if previous is None or previous.status != "finished" or previous.best_update is None:
            raise StoreError(f"The previous stage, trial {self.record.follows}, has no finished model.")
        return previous

    @cached_property
    def _inherited_encoder_digest(self) -> str | None:
        """The part of a cache key that identifies inherited encoder weights, or None if there are none."""
        if not select_encoder_weights(self.inherited_weights):
            return None
        if not self.record.follows:
            return self.record.starts_from
        # Not the previous stage's trial id: in another store, the same id has weights with other rounding errors.
        return read_manifest(self.store, self._read_previous_stage().model_prefix).sha256[WEIGHTS_FILE]


def _open_splits(store: Store, fingerprints: Mapping[str, Sequence[str]]) -> dict[str, Mix]:
    """Open each split from the `fingerprints` of its parts. A part that occurs several times is opened once."""
    open_part = cache(partial(PreparedSplit, store))
    return {name: Mix([open_part(part) for part in parts]) for name, parts in fingerprints.items()}


def _read_vocabulary(store: Store, trial_id: str) -> dict[str, bytes]:
    with open_scratch_directory() as directory:
        download_verified(store, get_vocabulary_prefix(trial_id), directory)
        return {name: path.read_bytes() for name, path in list_files(directory).items()}
