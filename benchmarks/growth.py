"""Scaling of time and memory with 10 times the images, and with 10 times the stages.

Small networks shorten the measurement without changing the memory per image: ESN's backbone is one ViT-Ti block, and
MUC's ResNet-32 has 8x8 inputs.
"""

from functools import partial

import timm
import torch

from avalanche_esn_muc import ESN, ESNModel, MUCLwF, MUCModel, Preprocessing, TokenCache
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from benchmarks.esn import load_benchmark, train_and_evaluate
from benchmarks.workload import Metrics, Workload, measure_seconds

SIZES = {"usual": (2, 50), "images": (2, 500), "stages": (20, 50)}
"""Number of five-class stages, and training images per class."""
CACHE_BYTES = 32 * 10**6


def measure_growth(workload: Workload, size: str, method: str) -> Metrics:
    """Time a complete stream of `method` at one of `SIZES`."""
    stage_count, images_per_class = map(workload.scale_count, SIZES[size])
    options = {"train_epochs": 2, "train_mb_size": 128, "evaluator": create_silent_evaluator}
    if method == "esn":
        model = ESNModel(timm.create_model("vit_tiny_patch16_224", depth=1))
        strategy = ESN(model=model, cache=TokenCache(memory_bytes=CACHE_BYTES), **options)
    else:
        model = MUCModel(preprocessing=Preprocessing(size=(8, 8)))
        strategy = MUCLwF(model=model, ood_data=torch.randn(500, 3, 8, 8), side_epochs=3, **options)
    data_directory = workload.create_subset(5 * stage_count, images_per_class, images_per_class // 5 + 1)
    benchmark = load_benchmark(model, data_directory, stage_count)
    return {size: measure_seconds(partial(train_and_evaluate, strategy, benchmark))}
