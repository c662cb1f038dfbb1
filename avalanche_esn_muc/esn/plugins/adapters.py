"""The plugin that trains the encoder's adapters on the first stage."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from avalanche_esn_muc.data.batches import ShardedBatchSampler, get_targets
from avalanche_esn_muc.data.samples import collate_unmixed, convert_to_class_ids, load_probe_batch
from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.training.auxiliary_loop import minimize_loss
from avalanche_esn_muc.training.optimizers import compute_cosine_factor
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.validation import check_at_least

BATCH_SIZE, MAX_EPOCHS = 16, 10
LEARNING_RATE, WARMUP_STEPS = 1e-3, 10
COSINE_SCALE = 16
IMAGES_PER_CLASS_MEAN = 8


class AdapterPlugin(Plugin):
    """Train the adapters of an `ESNModel` on the images of the first stage, before its head, then freeze them.

    The loss is the cross-entropy of a temporary cosine classifier. The classifier is initialized with the class means,
    so that large initial gradients do not distort the features. The plugin is a no-op for a model without adapters.

    Args:
        steps: The maximum number of Adam steps, with 16 images per step. Training also stops after 10 epochs.
    """

    def __init__(self, steps: int = 200) -> None:
        super().__init__()
        check_at_least(1, steps=steps)
        self.max_steps = steps

    def after_train_dataset_adaptation(
        self, strategy: StrategyProtocol[nn.Module], num_workers: int = 0, **kwargs: Any
    ) -> None:
        model = strategy.model
        if not isinstance(model, ESNModel) or model.stages or not model.encoder.adapters:
            return
        load_probe_batch(strategy.adapted_dataset)
        adapters = model.encoder.adapters
        for adapter in adapters:
            adapter.reset_parameters()

        def compute_features(images: Tensor) -> Tensor:
            return F.normalize(model.encode(images.to(strategy.device))[:, 0].float(), dim=1)

        try:
            with eval_mode(model):
                dataset = strategy.adapted_dataset.eval()
                self._train_adapters(adapters.requires_grad_(True), compute_features, dataset, num_workers)
        finally:
            adapters.requires_grad_(False)

    def _train_adapters(
        self,
        adapters: nn.Module,
        compute_features: Callable[[Tensor], Tensor],
        dataset: AvalancheDataset,
        num_workers: int,
    ) -> None:
        def create_loader(index_batches: list[list[int]]) -> DataLoader[Any]:
            return DataLoader(
                dataset,
                batch_sampler=index_batches,
                collate_fn=partial(collate_unmixed, dataset.collate_fn),
                num_workers=num_workers,
            )

        sampler, targets = ShardedBatchSampler(len(dataset), BATCH_SIZE), get_targets(dataset)
        class_ids = targets.unique()
        class_batches = [(targets == class_id).nonzero()[:IMAGES_PER_CLASS_MEAN, 0].tolist() for class_id in class_ids]
        with torch.no_grad():
            means = torch.stack([compute_features(images).mean(dim=0) for images, *_ in create_loader(class_batches)])
        classifier = nn.Parameter(F.normalize(means - means.mean(dim=0), dim=1))
        parameters = [classifier, *adapters.parameters()]
        distributed.broadcast_tensors(parameters)
        index_batches = list(islice(chain.from_iterable(repeat(sampler, MAX_EPOCHS)), self.max_steps))
        step_count = len(index_batches)

        def compute_loss(batch: Sequence[Tensor]) -> Tensor:
            images, labels, *_ = batch
            logits = COSINE_SCALE * compute_features(images) @ F.normalize(classifier, dim=1).T
            return F.cross_entropy(
                logits, torch.searchsorted(class_ids, convert_to_class_ids(labels)).to(logits.device)
            )

        minimize_loss(
            compute_loss,
            create_loader(index_batches),
            optimizer=torch.optim.Adam(parameters, LEARNING_RATE),
            compute_lr_factor=lambda step: min(1, (step + 1) / WARMUP_STEPS) * compute_cosine_factor(step / step_count),
            step_count=step_count,
            description="Training adapters",
        )
