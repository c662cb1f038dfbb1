"""The `demo` command, which compares the methods with naive fine-tuning on scikit-learn's handwritten digits."""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from torch import nn
from torch.utils.data import TensorDataset

from avalanche_esn_muc.data.preprocessing import Preprocessing
from avalanche_esn_muc.esn.model import ESNModel
from avalanche_esn_muc.esn.plus import ESNPlus
from avalanche_esn_muc.esn.strategy import ESN
from avalanche_esn_muc.muc.model import RESNET32_FEATURES, MUCModel, create_resnet32_extractor
from avalanche_esn_muc.muc.strategy import MUCMAS, MUCLwF, MUCPlus
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from avalanche_esn_muc.training.optimizers import create_sgd
from avalanche_esn_muc.utils.device import choose_device
from avalanche_esn_muc.utils.progress import track_progress
from avalanche_esn_muc.utils.rng import fork_seeded_rng

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
STAGE_COUNT = 2
DIGIT_PREPROCESSING = Preprocessing(size=(8, 8))
TRAIN_IMAGE_COUNT = 1000
RESNET_EPOCHS = 6


def run_command(options: Namespace) -> None:
    """Train each method, and print its final accuracy, final forgetting and run time."""
    factories = _get_strategy_factories(choose_device(options.device))
    print("Training on the digits 0 to 4, then on 5 to 9 without the earlier images, then testing on all ten.\n")
    print(f"{'method':<28}{'accuracy':>10}{'forgetting':>12}{'seconds':>9}", flush=True)
    for name, create_strategy in factories.items():
        start_time = time.perf_counter()
        with fork_seeded_rng("demo"):
            strategy = create_strategy()
            preprocessing = getattr(strategy.model, "preprocessing", DIGIT_PREPROCESSING)
            # The training transform would flip the digits, which changes their meaning.
            benchmark = _create_digit_benchmark(preprocessing.eval_transform)
            for experience in track_progress(benchmark.train_stream, name):
                strategy.train(experience)
                metrics = strategy.eval(benchmark.test_stream)
        accuracy, forgetting = (metrics[f"Final_{key}/eval_phase/test_stream"] for key in ("Accuracy", "Forgetting"))
        print(f"{name:<28}{accuracy:>10.1%}{forgetting:>12.1%}{time.perf_counter() - start_time:>9.0f}", flush=True)


def _get_strategy_factories(device: torch.device) -> dict[str, Callable[[], Any]]:
    common_arguments: dict[str, Any] = {"device": device, "evaluator": create_silent_evaluator}
    schedule: dict[str, Any] = {"train_epochs": RESNET_EPOCHS, "train_mb_size": 32, "eval_mb_size": 128}
    resnet_arguments = common_arguments | schedule

    def create_naive() -> Any:
        model = nn.Sequential(create_resnet32_extractor(), nn.Linear(RESNET32_FEATURES, 10))
        return Naive(model=model, optimizer=create_sgd(model.parameters(), MUCLwF.LEARNING_RATE), **resnet_arguments)

    def create_muc(strategy_class: type[MUCLwF | MUCMAS | MUCPlus]) -> Any:
        model = MUCModel(preprocessing=DIGIT_PREPROCESSING)
        return strategy_class(model=model, ood_data=_extract_ood_patches(), **resnet_arguments)

    return {
        "Naive, ResNet-32": create_naive,
        "MUC-LwF, ResNet-32": lambda: create_muc(MUCLwF),
        "MUC-MAS, ResNet-32": lambda: create_muc(MUCMAS),
        "MUCPlus, ResNet-32": lambda: create_muc(MUCPlus),
        "ESN, pretrained ViT-Ti": lambda: ESN(model=ESNModel(BACKBONE), **common_arguments),
        "ESNPlus, pretrained ViT-Ti": lambda: ESNPlus(model=ESNModel(BACKBONE), **common_arguments),
    }


def _create_digit_benchmark(transform: Callable[[Any], Any]) -> Any:
    """Create a benchmark with the digits 0 to 4 in the first experience, and 5 to 9 in the second."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)
    train_set = TensorDataset(images[:TRAIN_IMAGE_COUNT], labels[:TRAIN_IMAGE_COUNT])
    test_set = TensorDataset(images[TRAIN_IMAGE_COUNT:], labels[TRAIN_IMAGE_COUNT:])
    transforms = {"train_transform": transform, "eval_transform": transform}
    return nc_benchmark(train_set, test_set, STAGE_COUNT, task_labels=False, shuffle=False, **transforms)


def _extract_ood_patches() -> list[Image.Image]:
    """Return random patches of scikit-learn's two sample photographs, as out-of-distribution images."""
    photos = load_sample_images().images
    patches = np.concatenate([extract_patches_2d(photo, (32, 32), max_patches=250, random_state=0) for photo in photos])
    return [Image.fromarray(patch) for patch in patches]
