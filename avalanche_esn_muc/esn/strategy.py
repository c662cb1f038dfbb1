"""ESN as an Avalanche strategy."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

from avalanche.core import BasePlugin
from avalanche.training import plugins as stock
from torch import Tensor, nn
from torch.optim import Optimizer

from avalanche_esn_muc.data.batches import BATCH_SIZE, ShardedBatchSampler, iterate_shard_batches
from avalanche_esn_muc.data.device_loader import DeviceImageLoader, split_indices
from avalanche_esn_muc.data.samples import convert_to_class_ids, has_custom_collate, load_probe_batch
from avalanche_esn_muc.data.token_cache import TokenCache
from avalanche_esn_muc.esn.branches import ESNDERModel
from avalanche_esn_muc.esn.cached_encoder import CachedEncoder
from avalanche_esn_muc.esn.energy import AnchorForm
from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.plugins.adapters import AdapterPlugin
from avalanche_esn_muc.esn.plugins.anchor import EnergyAnchorPlugin
from avalanche_esn_muc.esn.plugins.temperature import PAPER_CANDIDATES, TemperaturePoolPlugin
from avalanche_esn_muc.esn.stage_tokens import StageTokenProvider
from avalanche_esn_muc.esn.views import ImageView, LazyBatch, LazyBatchLoader, SourceView, create_view
from avalanche_esn_muc.esn.voting import VotingModel
from avalanche_esn_muc.models.backbones import check_input
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.clipping import ClippingPlugin
from avalanche_esn_muc.training.optimizers import compute_cosine_factor
from avalanche_esn_muc.training.stock_plugins import OLD_SAMPLE_PLUGINS, Rejections
from avalanche_esn_muc.training.strategy import Criterion, StagedStrategy
from avalanche_esn_muc.utils.validation import check_at_least


class ESN(StagedStrategy, StageTokenProvider):
    """Energy Self-Normalization (Wang et al. 2023).

    Args:
        model: An `ESNModel`, or a timm model or name to create one from. Or an `ESNVPTModel` or `ESNDERModel`, which
            cannot use the token cache.
        optimizer: As in `StagedStrategy`.
        criterion: As in `StagedStrategy`.
        anchor: The target energy Δ (Eq. 7).
        anchor_weight: The weight λ of the anchor loss (Eq. 8).
        anchor_form: "code" follows the authors' code, and "paper" is Eq. 7 as printed.
        temperatures: The candidate temperatures Ψ.
        views: The number of encoded views of each training image, which the epochs cycle through. The first has the
            evaluation transform, and the others the training transform. None augments and encodes in every epoch, as
            in the authors' code.
        adapter_steps: The maximum number of training steps of the model's adapters, with 16 images per step.
        cache: A directory that persists tokens for later runs, or a `TokenCache` with custom capacities.
        plugins: Additional plugins, which run after the built-in ones.
        **kwargs: The arguments of `StagedStrategy`.

    Examples:
        >>> strategy = ESN(model=ESNModel())
    """

    MODEL = VotingModel
    MODEL_NAME = "ESNModel"
    EPOCHS = 30
    LEARNING_RATE = 0.01
    SCHEDULE = compute_cosine_factor
    MIN_STEPS_PER_STAGE = 1000
    FUSED_SGD = True

    model: VotingModel[Any]

    def __init__(
        self,
        model: nn.Module | str,
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        anchor: float = -10.0,
        anchor_weight: float = 0.1,
        anchor_form: AnchorForm = "code",
        temperatures: Sequence[float] = PAPER_CANDIDATES,
        views: int | None = 1,
        adapter_steps: int = 200,
        cache: TokenCache | str | PathLike[str] | None = None,
        plugins: Sequence[BasePlugin] | None = None,
        **kwargs: Any,
    ) -> None:
        check_at_least(1, views=views, adapter_steps=adapter_steps)
        check_at_least(0, anchor_weight=anchor_weight)
        staged_model = model if isinstance(model, StagedModel) else ESNModel(model)
        builtin_plugins = [
            ClippingPlugin() if isinstance(model, ESNDERModel) else AdapterPlugin(adapter_steps),
            EnergyAnchorPlugin(anchor, anchor_weight, anchor_form),
            TemperaturePoolPlugin(temperatures),
        ]
        super().__init__(staged_model, optimizer, criterion, plugins=[*builtin_plugins, *(plugins or [])], **kwargs)
        self.num_views = views
        self.cache = cache if isinstance(cache, TokenCache) else TokenCache(cache)
        # None while the encoder is being trained.
        self._cached_encoder: CachedEncoder | None = None
        self._token_loader: LazyBatchLoader | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A checkpoint has an empty cache. The next stage or evaluation creates these objects again.
        return super().__getstate__() | {"_cached_encoder": None, "_token_loader": None}

    def get_materialized_indices(self) -> range:
        has_lazy_images = isinstance(self.mbatch, LazyBatch) and not self.mbatch.is_materialized
        return range(int(has_lazy_images), len(self.mbatch))

    def encode_minibatch(self, rows: slice) -> Tensor:
        if self._cached_encoder is None or (self.is_training and self.num_views is None):
            return super().encode_minibatch(rows)
        if isinstance(self.mbatch, LazyBatch) and self.mbatch.has_original_images():
            return self._cached_encoder.encode_rows(self.mbatch.view, self.mbatch.rows[rows], keep=True)
        # A plugin may have modified the training images, and modified images are unlikely to recur.
        return self._cached_encoder.encode(self.mb_x[rows], keep=not self.is_training)

    def iterate_stage_tokens(self) -> Iterator[tuple[Tensor, Tensor]]:
        # The encoder of the epochs is None if it was trained, so it is still valid otherwise.
        encoder = self._cached_encoder or self._create_cached_encoder(during_epochs=False)
        if has_custom_collate(self.adapted_dataset):
            for images, labels, *_ in iterate_shard_batches(self.adapted_dataset.eval(), "Encoding", BATCH_SIZE):
                tokens = encoder.encode(images, keep=False) if encoder else images.to(self.device)
                yield tokens, convert_to_class_ids(labels)
            return
        view = self._token_loader.views[0] if self._token_loader else self._create_view(0)
        for rows in split_indices(range(len(view.keys)), BATCH_SIZE):
            tokens = encoder.encode_rows(view, rows, keep=False) if encoder else view.load_images(rows).to(self.device)
            yield tokens, convert_to_class_ids(view.labels[0][rows])

    def train(self, experiences: Any, eval_streams: Sequence[Any] | None = None, **kwargs: Any) -> dict[str, Any]:
        try:
            return super().train(experiences, eval_streams, **kwargs)
        finally:
            self._release_stage_tokens()

    def create_train_loader(self, sampler: ShardedBatchSampler, **kwargs: Any) -> Iterable[Any]:
        self._release_stage_tokens()
        # Reject invalid images before the model adds a head for them.
        check_input(self.model.pretrained, load_probe_batch(self.adapted_dataset)[0])
        self._cached_encoder = self._create_cached_encoder(during_epochs=True)
        if self.num_views is None:
            return super().create_train_loader(sampler, **kwargs)
        view_indices = range(min(self.num_views, self.train_epochs))
        views = [self._create_view(index, kwargs.get("num_workers", 0)) for index in view_indices]
        self._token_loader = LazyBatchLoader(views, sampler)
        return self._token_loader

    def _create_cached_encoder(self, *, during_epochs: bool) -> CachedEncoder | None:
        """Return None if the model has no shared encoder, or if `during_epochs` and the stage trains the encoder."""
        if not isinstance(self.model, ESNModel) or (
            during_epochs and self.model.is_encoder_trainable(self._stage_index)
        ):
            return None
        return CachedEncoder(self.model, self.cache)

    def _create_view(self, view_index: int, num_workers: int = 0) -> ImageView:
        """Read a view of the stage, and cache its tokens if the epochs use them. View 0 is not augmented."""
        dataset = self.adapted_dataset if view_index else self.adapted_dataset.eval()
        store_tokens = self._cached_encoder.store if self._cached_encoder and self.num_views else None
        return create_view(dataset, (self.seed, self._stage_index, view_index), self.device, store_tokens, num_workers)

    def training_epoch(self, **kwargs: Any) -> None:
        if self._token_loader:
            self._token_loader.epoch_index = self.clock.train_exp_epochs
        super().training_epoch(**kwargs)

    def finish_stage(self, **kwargs: Any) -> None:
        super().finish_stage(**kwargs)
        self._release_stage_tokens()

    def _release_stage_tokens(self) -> None:
        if self._token_loader:
            self.cache.release(key for view in self._token_loader.views for key in view.keys)
        self._token_loader = self._cached_encoder = None

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        stage_encoder, is_stage_unfinished = self._cached_encoder, self._stage_start_snapshot is not None
        self._cached_encoder = stage_encoder or self._create_cached_encoder(during_epochs=is_stage_unfinished)
        try:
            return super().eval(exp_list, **kwargs)
        finally:
            self._cached_encoder = stage_encoder

    def make_eval_dataloader(self, shuffle: bool = False, **kwargs: Any) -> None:
        super().make_eval_dataloader(shuffle, **kwargs)
        loader = self.dataloader
        if isinstance(loader, DeviceImageLoader) and loader.images.transform.is_deterministic:
            self.dataloader = LazyBatchLoader([SourceView(loader.images)], loader.batches)

    def get_rejected_plugins(self) -> Rejections:
        rejections: dict[tuple[type, ...], str] = {
            **super().get_rejected_plugins(),
            (stock.ReplayPlugin, *OLD_SAMPLE_PLUGINS): "each head is trained on the images of one stage only",
            (stock.LFLPlugin, stock.FeatureDistillationPlugin): "the stages share no trained feature vector to distill",
        }
        if not (isinstance(self.model, ESNModel) and (self.model.share_block or self.model.is_encoder_trainable(1))):
            regularizers = stock.EWCPlugin, stock.LwFPlugin, stock.MASPlugin, stock.RWalkPlugin
            reason = "everything that earlier stages use is frozen, so a regularizer has no effect"
            rejections[*regularizers, stock.SynapticIntelligencePlugin] = reason
        return rejections
