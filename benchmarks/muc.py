"""Speed measurements of MUC. Each `measure_*` function runs in a separate process."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from avalanche.benchmarks import CLStream, nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models.resnet32 import resnet32
from avalanche.training import MAS, LwF
from avalanche.training.templates import SupervisedTemplate
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from avalanche_esn_muc import MUCMAS, MUCLwF, MUCModel, SideClassifierPlugin, SideMASPlugin
from avalanche_esn_muc.muc.losses import side_loss
from avalanche_esn_muc.training.optimizers import create_sgd
from avalanche_esn_muc.utils.device import choose_device
from benchmarks.workload import Metrics, Workload, measure_seconds

BATCH_SIZE, CLASSES_PER_TASK = 128, 20
EVAL_TRANSFORM = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.5,) * 3, (0.25,) * 3)])
TRAIN_TRANSFORM = transforms.Compose(
    [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), EVAL_TRANSFORM]
)


class InMemoryDataset(Dataset):
    """Images decoded at construction, like those of torchvision's CIFAR-100."""

    def __init__(self, directory: Path) -> None:
        source = ImageFolder(directory)
        self.pixels, self.targets = [image.resize((32, 32)).tobytes() for image, _ in source], source.targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.frombytes("RGB", (32, 32), self.pixels[index]), self.targets[index]


class EpochsFinished(Exception):
    """Raised by `StopAfterEpochsPlugin`."""


class StopAfterEpochsPlugin(SupervisedPlugin):
    """Abort training after the last epoch. The hooks that follow it are measured separately."""

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs + 1 == strategy.train_epochs:
            raise EpochsFinished


def create_train_stream(workload: Workload, task_count: int, images_per_class: int) -> CLStream:
    """Return the training stream of an `nc_benchmark` with torchvision's transforms."""
    class_count = task_count * workload.scale_count(CLASSES_PER_TASK)
    root = workload.create_subset(class_count, workload.scale_count(images_per_class), 1)
    splits = InMemoryDataset(root / "train"), InMemoryDataset(root / "test")
    options = {"shuffle": False, "train_transform": TRAIN_TRANSFORM, "eval_transform": EVAL_TRANSFORM}
    return nc_benchmark(*splits, task_count, task_labels=False, **options).train_stream


def create_strategy_stub(workload: Workload, images_per_class: int) -> SimpleNamespace:
    """Return the strategy attributes that plugins read after the first phase of a task."""
    model = MUCModel().to(choose_device())
    model.add_head(range(workload.scale_count(CLASSES_PER_TASK)))
    dataset = create_train_stream(workload, 1, images_per_class)[0].dataset
    return SimpleNamespace(model=model, adapted_dataset=dataset, device=choose_device())


def measure_epoch(workload: Workload, implementation: str, method: str) -> Metrics:
    """Return the mean epoch duration of the second task, including its setup, with the default evaluator."""
    stream, epoch_count = create_train_stream(workload, 2, 64), workload.scale_count(4)
    options = {"train_mb_size": BATCH_SIZE, "train_epochs": 1, "device": choose_device()}
    if implementation == "ours":
        create_strategy = {"lwf": MUCLwF, "mas": MUCMAS}[method]
        strategy = create_strategy(model=MUCModel(), ood_data=torch.randn(8, 3, 32, 32), side_epochs=1, **options)
    else:
        network = resnet32(num_classes=2 * CLASSES_PER_TASK)
        create_strategy = {"lwf": partial(LwF, alpha=1, temperature=2), "mas": partial(MAS, lambda_reg=0.01)}[method]
        optimizer = create_sgd(network.parameters(), 0.1)
        strategy = create_strategy(model=network, optimizer=optimizer, criterion=nn.CrossEntropyLoss(), **options)
    strategy.train(stream[0])
    strategy.train_epochs = epoch_count
    strategy.plugins.insert(0, StopAfterEpochsPlugin())

    def train_second_task() -> None:
        with suppress(EpochsFinished):
            strategy.train(stream[1])

    return {implementation: measure_seconds(train_second_task) / epoch_count}


def measure_second_phase(workload: Workload, implementation: str) -> Metrics:
    """Time side classifier training. The baseline runs the extractor on every batch."""
    strategy, epoch_count = create_strategy_stub(workload, 16), workload.scale_count(80)
    model, head, device = strategy.model.eval(), strategy.model.heads[0], strategy.device
    ood_images = torch.randn(len(strategy.adapted_dataset), 3, 32, 32)

    def train_without_cached_features() -> None:
        optimizer = create_sgd([head.side_weight.requires_grad_(), head.side_bias.requires_grad_()], 0.1)
        for _ in range(epoch_count):
            loaders = (DataLoader(data, BATCH_SIZE, shuffle=True) for data in (strategy.adapted_dataset, ood_images))
            for (images, labels, _), ood_batch in zip(*loaders, strict=True):
                with torch.no_grad():
                    features, ood_features = (model.encode(batch.to(device)) for batch in (images, ood_batch))
                optimizer.zero_grad()
                side_loss(
                    head.compute_side_logits(features), labels.to(device), head.compute_side_logits(ood_features)
                ).backward()
                optimizer.step()

    functions = {
        "ours": partial(SideClassifierPlugin(ood_images, epochs=epoch_count).after_training_exp, strategy),
        "baseline": train_without_cached_features,
    }
    return {implementation: measure_seconds(functions[implementation])}


def measure_importance(workload: Workload, implementation: str) -> Metrics:
    """Time MAS importance estimation. The baseline runs one backward pass per image and classifier."""
    strategy = create_strategy_stub(workload, 32)
    model = strategy.model.eval()

    def accumulate_per_image() -> None:
        model.precision = "float32"
        parameters = list(model.extractor.to(memory_format=torch.contiguous_format).parameters())
        totals = [[torch.zeros_like(parameter) for parameter in parameters] for _ in range(1 + model.side_classifiers)]
        for image, *_ in strategy.adapted_dataset.eval():
            classifier_logits = model.heads[0](model.encode(image[None].to(strategy.device)))[0]
            for logits, importance in zip(classifier_logits, totals, strict=True):
                gradients = torch.autograd.grad(logits.square().mean(), parameters, retain_graph=True)
                torch._foreach_add_(importance, torch._foreach_abs(gradients))

    functions = {"ours": partial(SideMASPlugin().after_training_exp, strategy), "baseline": accumulate_per_image}
    return {implementation: measure_seconds(functions[implementation])}
