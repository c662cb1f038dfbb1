"""Speed measurements of ESN. Each `measure_*` function runs in a separate process."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from avalanche.benchmarks import CLScenario
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from avalanche_esn_muc import ESN, ESNModel, MUCModel, TokenCache
from avalanche_esn_muc.benchmarks import SplitImageFolder
from avalanche_esn_muc.esn.cached_encoder import CachedEncoder
from avalanche_esn_muc.esn.energy import count_latest_stage_selections
from avalanche_esn_muc.esn.plugins.temperature import PAPER_CANDIDATES
from avalanche_esn_muc.esn.views import create_view
from avalanche_esn_muc.models.packed_linear import PackedLinear
from avalanche_esn_muc.models.weight_cache import DerivedWeightCache
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.runner import run_training
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from avalanche_esn_muc.training.optimizers import create_sgd
from avalanche_esn_muc.utils.device import autocast, choose_device, choose_precision
from benchmarks.reference_esn import ReferenceHead, train_reference_esn
from benchmarks.workload import Metrics, Workload, measure_interleaved, measure_seconds

STAGE_COUNT, EPOCH_COUNT, BATCH_SIZE = 2, 30, 128


def load_benchmark(model: ESNModel | MUCModel, data_directory: Path, stage_count: int) -> CLScenario:
    """Split `data_directory` into `stage_count` experiences, with the transforms of `model`."""
    transforms = {"train_transform": model.train_transform, "eval_transform": model.eval_transform}
    return SplitImageFolder(stage_count, dataset_root=data_directory, **transforms)


def train_and_evaluate(strategy: SupervisedTemplate, benchmark: CLScenario) -> None:
    """Train each experience, then evaluate all experiences up to it."""
    for experience_count, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[:experience_count])


def fill_token_cache(model: ESNModel, dataset: AvalancheDataset, cache: TokenCache) -> None:
    """Encode the images of `dataset` that `cache` lacks."""
    encoder = CachedEncoder(model, cache)
    create_view(dataset.eval(), (), encoder.device, encoder.store)


def measure_stream(workload: Workload, implementation: str) -> Metrics:
    """Time a complete stream, including loading the backbone."""
    data_directory = workload.create_subset(4, workload.scale_count(8), 2)
    epoch_count = workload.scale_count(EPOCH_COUNT)

    def train_esn(num_views: int | None) -> None:
        model = ESNModel(workload.backbone)
        strategy = ESN(model=model, views=num_views, train_epochs=epoch_count, evaluator=create_silent_evaluator)
        train_and_evaluate(strategy, load_benchmark(model, data_directory, STAGE_COUNT))

    functions = {
        "ours": partial(train_esn, 1),
        "uncached": partial(train_esn, None),
        "baseline": partial(train_reference_esn, data_directory, workload.backbone, STAGE_COUNT, epoch_count),
    }
    return {implementation: measure_seconds(functions[implementation])}


def measure_esn_plus(workload: Workload, implementation: str) -> Metrics:
    """Time ESNPlus, with ESN as the baseline. Both start with an empty cache."""
    config = RunConfig(
        method={"ours": "esn-plus", "baseline": "esn"}[implementation],
        data=workload.create_subset(10, workload.scale_count(60), workload.scale_count(10)),
        backbone=workload.backbone,
        experiences=STAGE_COUNT,
        epochs=workload.scale_count(EPOCH_COUNT),
    )
    return {implementation: measure_seconds(partial(run_training, config, workload.create_directory()))}


def measure_command_line(workload: Workload, implementation: str) -> Metrics:
    """Time a training command, including interpreter startup."""
    data_directory = workload.create_subset(10, workload.scale_count(40), workload.scale_count(10))
    epoch_count = workload.scale_count(EPOCH_COUNT)
    options = {"method": "esn", "data": data_directory, "backbone": workload.small_backbone, "experiences": STAGE_COUNT}
    options |= {"epochs": epoch_count, "out": workload.create_directory()}
    arguments = {
        "ours": ["avalanche_esn_muc", "train", *(f"--{name}={value}" for name, value in options.items())],
        "baseline": ["benchmarks.reference_esn", data_directory, workload.small_backbone, STAGE_COUNT, epoch_count],
    }
    command = [sys.executable, "-m", *map(str, arguments[implementation])]
    return {implementation: measure_seconds(partial(subprocess.run, command, check=True, capture_output=True))}


def measure_warm_cache(workload: Workload, implementation: str) -> Metrics:
    """Time a run whose tokens are all cached. The implementation "fill" populates the cache and is not timed."""
    if implementation == "fill":
        model = ESNModel(workload.backbone).to(choose_device())
        benchmark = load_benchmark(model, workload.data_directory, 1)
        for experience in (*benchmark.train_stream, *benchmark.test_stream):
            fill_token_cache(model, experience.dataset, TokenCache(workload.cache_directory, memory_bytes=0))
        return {}
    settings = {"experiences": workload.scale_count(10), "epochs": workload.scale_count(EPOCH_COUNT), "seed": 1}
    config = RunConfig(method="esn", data=workload.data_directory, backbone=workload.backbone, **settings)
    train = partial(run_training, config, workload.create_directory(), cache_directory=workload.cache_directory)
    return {implementation: measure_seconds(train)}


def measure_peak_flops(workload: Workload, device: torch.device) -> Metrics:
    """Return the FLOP/s of a large matrix product, with plain weights and, where supported, packed weights."""
    matrix_size = workload.scale_count(2048 if device.type == "cpu" else 8192, 64)
    dtype = getattr(torch, choose_precision("auto", device))
    matrix = torch.nn.Parameter(torch.randn(matrix_size, matrix_size, dtype=dtype, device=device), requires_grad=False)
    products, weight_cache = {"plain": lambda: F.linear(matrix, matrix)}, DerivedWeightCache()

    def multiply_packed() -> None:
        with PackedLinear(weight_cache):
            F.linear(matrix, matrix)

    if device.type == "cpu" and dtype == torch.bfloat16:
        products["packed"] = multiply_packed
    durations = measure_interleaved(products, workload.scale_count(30))
    return {f"{name}_flops": 2 * matrix_size**3 / seconds for name, seconds in durations.items()}


@torch.no_grad()
def measure_encoding(workload: Workload, implementation: str) -> Metrics:
    """Time encoding from image files, and report the FLOPs per image and the device's peak FLOP/s."""
    device, model = choose_device(), ESNModel(workload.backbone)
    dataset = load_benchmark(model, workload.create_subset(8, workload.scale_count(32), 1), 1).train_stream[0].dataset
    with FlopCounterMode(display=False) as counter:
        for block in model.encoder.vit.blocks:
            block.attn.fused_attn = False
        model.encoder.vit.forward_features(dataset[0][0][None])
    model.to(device)
    peak_flops = measure_peak_flops(workload, device)
    durations = measure_interleaved({implementation: lambda: fill_token_cache(model, dataset, TokenCache())}, 2)
    return durations | peak_flops | {"images": len(dataset), "flops_an_image": counter.get_total_flops()}


def measure_head_step(workload: Workload, implementation: str, token_count: int | None) -> Metrics:
    """Time a head's forward pass, backward pass and update on `token_count` tokens per image (None: all)."""
    device = choose_device()
    model = ESNModel(workload.backbone).to(device)
    model.add_head(range(10))
    vit = model.encoder.vit
    reference_head = ReferenceHead(vit.embed_dim, vit.blocks[0].attn.num_heads, 10).to(device)
    tokens = torch.randn(BATCH_SIZE, token_count or vit.pos_embed.shape[1], vit.embed_dim, device=device).half()
    labels = torch.randint(10, (BATCH_SIZE,), device=device)

    def forward_reference() -> Tensor:
        with autocast("auto", device):
            return reference_head(tokens.float())

    def create_step(forward: Callable[[], Tensor], module: torch.nn.Module) -> Callable[[], None]:
        optimizer = create_sgd(module.parameters(), 0.01, fused=True)

        def run_step() -> None:
            optimizer.zero_grad()
            F.cross_entropy(forward(), labels).backward()
            optimizer.step()

        return run_step

    steps = {
        "ours": create_step(partial(model.compute_training_logits, tokens), model.heads),
        "baseline": create_step(forward_reference, reference_head),
    }
    return measure_interleaved(steps, workload.scale_count(10))


@torch.no_grad()
def measure_prediction(workload: Workload, implementation: str, stage_count: int, batch_size: int) -> Metrics:
    """Time the backbone and the heads separately, so that the backbone's variance does not affect their ratio."""
    model = ESNModel(workload.backbone)
    for stage in range(workload.scale_count(stage_count)):
        model.add_head(range(10 * stage, 10 * stage + 10))
        model.heads[-1].temperature.fill_(PAPER_CANDIDATES[stage])
    model.to(choose_device()).eval()
    images = torch.randn(batch_size, 3, *model.preprocessing.size, device=choose_device())
    features = []
    steps = {
        "backbone": lambda: features.append(model.encode(images)),
        "heads": lambda: model.forward_head(features.pop()),
    }
    durations = measure_interleaved(steps, workload.scale_count(20) if batch_size == 1 else 2)
    return {"baseline": durations["backbone"], "ours": sum(durations.values())}


def measure_temperature_search(workload: Workload, implementation: str) -> Metrics:
    """Time the search on standard normal logits, its worst case: most samples' stage depends on the temperature."""
    logits = torch.randn(workload.scale_count(50_000), 20, 10, device=choose_device())
    candidates = torch.tensor(PAPER_CANDIDATES, device=logits.device)
    return {implementation: measure_seconds(partial(count_latest_stage_selections, logits, candidates))}
