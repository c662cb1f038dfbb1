"""The plugin that trains with exemplars (MUC, §4.5)."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from avalanche.benchmarks import DatasetExperience
from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from avalanche_esn_muc.data.batches import BATCH_SIZE, ShardedBatchSampler, get_targets
from avalanche_esn_muc.data.device_loader import create_device_loader
from avalanche_esn_muc.data.samples import collate_unmixed, convert_to_class_ids
from avalanche_esn_muc.muc.model import MUCModel
from avalanche_esn_muc.muc.plugins.rehearsal import RehearsalPlugin
from avalanche_esn_muc.training.auxiliary_loop import minimize_loss
from avalanche_esn_muc.training.optimizers import compute_cosine_factor, create_sgd
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from avalanche_esn_muc.utils.validation import check_at_least

LEARNING_RATE = 0.01


class ExemplarPlugin(Plugin):
    """Add exemplars of earlier tasks to the training data, and fine-tune on a class-balanced set after each task.

    It requires `RehearsalPlugin`, and must come after that and before the plugins that use the final extractor.

    Args:
        budget: The total number of exemplars. They are sampled at random, with at least one per class.
        epochs: The number of epochs of balanced fine-tuning.
    """

    runs_after = (RehearsalPlugin,)

    def __init__(self, budget: int = 2000, epochs: int = 30) -> None:
        super().__init__()
        check_at_least(1, budget=budget, epochs=epochs)
        self.num_exemplars, self.num_epochs = budget, epochs
        # For each task, its dataset and the shuffled image indices of each class.
        self._tasks: list[tuple[AvalancheDataset, list[list[int]]]] = []

    def select_exemplars(self, dataset: AvalancheDataset, task_index: int, seed: int) -> None:
        """Shuffle the images of each class of a task. The exemplars of a class are a prefix of that order."""
        targets = get_targets(dataset)
        with fork_seeded_rng(seed, task_index, "exemplars"):
            permutation = torch.randperm(len(targets))
        class_indices = [permutation[targets[permutation] == class_id].tolist() for class_id in targets.unique()]
        self._tasks[task_index:] = [(dataset.train(), class_indices)]

    def get_exemplars(self, task_count: int) -> list[AvalancheDataset]:
        """Return the exemplars of the first `task_count` tasks, with the budget divided equally among their classes."""
        tasks = self._tasks[:task_count]
        class_count = sum(len(class_indices) for _, class_indices in tasks)
        images_per_class = max(1, self.num_exemplars // max(1, class_count))
        return [
            dataset.subset([index for indices in class_indices for index in indices[:images_per_class]])
            for dataset, class_indices in tasks
        ]

    def restore_experience(
        self, strategy: StagedStrategyProtocol, experience: DatasetExperience, stage_index: int
    ) -> None:
        """Select the same exemplars again from the seed, because no checkpoint file contains images."""
        self.select_exemplars(experience.dataset, stage_index, strategy.seed)

    def after_train_dataset_adaptation(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        task_count = len(strategy.model.heads)
        if task_count > len(self._tasks):
            raise ValueError(
                f"the model has {task_count} trained tasks, but ExemplarPlugin has exemplars of {len(self._tasks)}. "
                "A saved model contains no exemplars."
            )
        if task_count:
            strategy.adapted_dataset = concat_datasets([strategy.adapted_dataset, *self.get_exemplars(task_count)])

    def after_training_exp(self, strategy: StrategyProtocol[MUCModel], **kwargs: Any) -> None:
        model, task_count = strategy.model, len(strategy.model.heads)
        seed = strategy.seed if isinstance(strategy, StagedStrategyProtocol) else 0
        self.select_exemplars(strategy.experience.dataset, task_count - 1, seed)
        if task_count > 1:
            self._fine_tune(model, concat_datasets(self.get_exemplars(task_count)), strategy.device)

    def _fine_tune(self, model: MUCModel, dataset: AvalancheDataset, device: torch.device) -> None:
        def compute_loss(batch: Sequence[Tensor]) -> Tensor:
            images, labels, *_ = batch
            return F.cross_entropy(model(images.to(device)), convert_to_class_ids(labels).to(device))

        sampler = ShardedBatchSampler(len(dataset), BATCH_SIZE)
        loader = create_device_loader(dataset, sampler, device) or DataLoader(
            dataset, batch_sampler=sampler, collate_fn=partial(collate_unmixed, dataset.collate_fn)
        )
        model.train().set_rehearsal_mode(True)
        try:
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
            minimize_loss(
                compute_loss,
                chain.from_iterable(repeat(loader, self.num_epochs)),
                optimizer=create_sgd(parameters, LEARNING_RATE),
                compute_lr_factor=lambda step: compute_cosine_factor(step // len(sampler) / self.num_epochs),
                step_count=self.num_epochs * len(sampler),
                description="Balanced fine-tuning",
            )
            distributed.sync_batch_norm_stats(model)
        finally:
            model.set_rehearsal_mode(False)
