"""The second phase of MUC, which trains the side classifiers of a task on the features of the frozen extractor."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from avalanche_esn_muc.data.batches import BATCH_SIZE
from avalanche_esn_muc.data.samples import load_probe_batch
from avalanche_esn_muc.models.staged_model import eval_mode
from avalanche_esn_muc.muc.features import extract_features
from avalanche_esn_muc.muc.losses import side_loss
from avalanche_esn_muc.muc.model import MUCModel, TaskHeads
from avalanche_esn_muc.muc.plugins.exemplars import ExemplarPlugin
from avalanche_esn_muc.training.auxiliary_loop import minimize_loss
from avalanche_esn_muc.training.optimizers import compute_multistep_factor, create_sgd
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StrategyProtocol
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.validation import check_at_least

LEARNING_RATE = 0.1
MILESTONES = (40 / 80, 60 / 80, 70 / 80)


class OODImages(Dataset[tuple[Tensor, int]]):
    """A subset of an out-of-distribution dataset, with the label -1.

    Args:
        dataset: A labeled or unlabeled dataset.
        indices: The indices of the subset.
        model: Its `eval_transform` is applied to every image that is not already a float tensor.
    """

    def __init__(self, dataset: Any, indices: list[int], model: MUCModel) -> None:
        self.dataset, self.indices, self.transform = dataset, indices, model.eval_transform

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self.dataset[self.indices[index]]
        image = sample[0] if isinstance(sample, tuple | list) else sample
        return image if isinstance(image, Tensor) and image.is_floating_point() else self.transform(image), -1


def train_side_classifiers(
    head: TaskHeads, views: Sequence[tuple[Tensor, Tensor]], ood_features: Tensor, epochs: int, weight: float = 1.0
) -> None:
    """Minimize Eq. 5 over the side classifiers of `head`.

    Args:
        head: The heads of the task.
        views: For each view of the task, its features, shape [num_images, feature_dim], and their indices into
            `head.classes`, shape [num_images]. Epochs cycle through the views.
        ood_features: Shape [num_ood_images, feature_dim].
        epochs: The number of epochs.
        weight: The weight of the discrepancy loss.
    """

    def iterate_batches() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for epoch_index in range(epochs):
            features, targets = views[epoch_index % len(views)]
            for indices in torch.randperm(len(targets), device=features.device).split(BATCH_SIZE):
                ood_indices = torch.randint(len(ood_features), indices.shape, device=features.device)
                yield features[indices], targets[indices], ood_features[ood_indices]

    def compute_loss(batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        features, batch_targets, batch_ood_features = batch
        return side_loss(
            head.compute_side_logits(features), batch_targets, head.compute_side_logits(batch_ood_features), weight
        )

    steps_per_epoch = math.ceil(len(views[0][1]) / BATCH_SIZE)
    try:
        head.set_side_heads_trainable(True)
        minimize_loss(
            compute_loss,
            iterate_batches(),
            optimizer=create_sgd([head.side_weight, head.side_bias], LEARNING_RATE),
            compute_lr_factor=lambda step: compute_multistep_factor(step // steps_per_epoch / epochs, MILESTONES),
            step_count=epochs * steps_per_epoch,
            description="Training side classifiers",
            average_gradients=False,
        )
    finally:
        head.set_side_heads_trainable(False)


class OODPlugin(Plugin):
    """The base class of the plugins that train side classifiers. It validates `ood_data` before each task."""

    def __init__(self, ood_data: Any) -> None:
        super().__init__()
        if ood_data is None or isinstance(ood_data, str) or len(ood_data) == 0:
            raise ValueError(
                "side classifiers require `ood_data`, a non-empty dataset of out-of-distribution images (the paper "
                "uses SVHN). MUCModel(side_classifiers=0) gives the baseline without them."
            )
        self.ood_data = ood_data

    def after_train_dataset_adaptation(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        ood_image, image = (
            OODImages(self.ood_data, [0], strategy.model)[0][0],
            load_probe_batch(strategy.adapted_dataset)[0][0],
        )
        if ood_image.shape != image.shape:
            raise ValueError(
                f"the images of ood_data must have the task's shape {tuple(image.shape)}, got "
                f"{tuple(ood_image.shape)}. Use the same evaluation transform for both datasets."
            )


class SideClassifierPlugin(OODPlugin):
    """Train the side classifiers after each task to agree on its images and disagree on OOD images (Eq. 2 to 5).

    It must come after `ExemplarPlugin`, because it uses the final extractor.

    Args:
        ood_data: A labeled or unlabeled dataset of out-of-distribution images. Float tensors are used unchanged, and
            other images pass through the model's `eval_transform`. Each task samples up to as many as it has images.
        epochs: The number of epochs of this phase.
        views: The number of augmented views of each image, whose features are extracted once.
    """

    runs_after = (ExemplarPlugin,)

    def __init__(self, ood_data: Any, *, epochs: int = 80, views: int = 3) -> None:
        super().__init__(ood_data)
        check_at_least(1, epochs=epochs, views=views)
        self.num_epochs, self.num_views = epochs, views

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], num_workers: int = 0, **kwargs: Any) -> None:
        model, dataset, head = strategy.model, strategy.adapted_dataset, strategy.model.stages[-1]
        if not model.side_classifiers:
            return
        ood_indices = distributed.broadcast_object(torch.randperm(len(self.ood_data))[: len(dataset)].tolist())
        extract = partial(extract_features, encode=model.encode, device=strategy.device, num_workers=num_workers)
        views = []
        with eval_mode(model):
            for _ in range(min(self.num_views, self.num_epochs)):
                features, labels = extract(dataset)
                is_in_task = torch.isin(labels, head.classes)
                views.append((features[is_in_task], torch.searchsorted(head.classes, labels[is_in_task])))
            ood_features = extract(OODImages(self.ood_data, ood_indices, model))[0]
        train_side_classifiers(head, views, ood_features, self.num_epochs)
        distributed.broadcast_tensors([head.side_weight, head.side_bias])
