"""Runs that analyze the models of a completed run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from avalanche_esn_muc import ESNModel, MUCModel, TokenCache, load_model
from avalanche_esn_muc.data.batches import BATCH_SIZE
from avalanche_esn_muc.data.device_loader import split_indices
from avalanche_esn_muc.data.images import ImageSourceDataset
from avalanche_esn_muc.esn.cached_encoder import CachedEncoder
from avalanche_esn_muc.esn.views import create_view
from avalanche_esn_muc.models.readout import Readout
from avalanche_esn_muc.muc.plugins.side_classifiers import OODImages
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.directory import get_stage_directory
from avalanche_esn_muc.runs.factories import create_run_benchmark
from avalanche_esn_muc.runs.plugin_states import get_plugin_state_path
from avalanche_esn_muc.runs.resolution import ResolvedRun, resolve_run
from avalanche_esn_muc.training.metrics import compute_final_accuracy, compute_final_forgetting
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from avalanche_esn_muc.utils.tensor_files import read_tensors
from experiments.common.protocols import Result, Run, train_run


class CompletedRun:
    """The data of a completed run, and its model after each task. Tasks are numbered from 1."""

    def __init__(self, resolved_run: ResolvedRun, run_directory: Path, cache_directory: Path) -> None:
        self.resolved_run, self.run_directory, self.cache_directory = resolved_run, run_directory, cache_directory
        model = load_model(run_directory)
        self.task_count = len(model.heads)
        self.benchmark = create_run_benchmark(resolved_run, model)

    def load_model(self, task: int) -> ESNModel | MUCModel:
        """Load the model after `task`. ESN's stages are isolated, so that is its final model without later heads."""
        stage_directory = get_stage_directory(self.run_directory, task)
        model = load_model(
            self.run_directory if self.resolved_run.config.method_spec.uses_backbone else stage_directory
        )
        model.truncate_heads(task)
        return model

    def load_importance(self, task: int) -> dict[str, Tensor]:
        """Load the MAS importance after `task`, keyed by parameter name."""
        return read_tensors(get_plugin_state_path(get_stage_directory(self.run_directory, task), "importance"))[0]

    def get_train_dataset(self, task: int) -> AvalancheDataset:
        return self.benchmark.train_stream[task - 1].dataset

    def sample_ood_dataset(self, image_count: int) -> Dataset:
        images = ImageSourceDataset(self.resolved_run.ood_sources)
        return OODImages(images, torch.randperm(len(images))[:image_count].tolist(), self.load_model(1))

    @torch.no_grad()
    def evaluate_readouts(self, task: int, readouts: Sequence[Readout | None]) -> Tensor:
        """Evaluate the model after `task` with each of `readouts` on the test sets up to `task`.

        Returns:
            Accuracies, shape [len(readouts), task].
        """
        model = self.load_model(task)
        trained_readout = model.readout
        correct_counts = torch.zeros(len(readouts), task, dtype=torch.float64)
        test_sets = [experience.dataset for experience in self.benchmark.test_stream[:task]]
        for experience_index, test_set in enumerate(test_sets):
            for features, labels in iterate_features(model, test_set, self.cache_directory):
                for readout_index, readout in enumerate(readouts):
                    model.readout = readout
                    predictions = model.forward_head(features).scores.argmax(dim=1)
                    correct_counts[readout_index, experience_index] += (predictions == labels).sum()
                model.readout = trained_readout
        return correct_counts / torch.tensor([len(test_set) for test_set in test_sets])


def iterate_features(
    model: ESNModel | MUCModel, dataset: AvalancheDataset, cache_directory: Path
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of `model.forward_features` with their labels. ESN's features come from the token cache."""
    view = create_view(dataset, (), torch.device("cpu"))
    is_cached = isinstance(model, ESNModel)
    encoder = CachedEncoder(model, TokenCache(cache_directory, memory_bytes=0)) if is_cached else None
    for rows in split_indices(range(len(dataset)), BATCH_SIZE):
        features = (
            encoder.encode_rows(view, rows, keep=True) if encoder else model.forward_features(view.load_images(rows))
        )
        yield features, view.labels[0][rows]


type Analyzer = Callable[[CompletedRun], Result]


@torch.no_grad()
def compute_outputs(network: Callable[[Tensor], Tensor], dataset: Dataset) -> Tensor:
    """Apply `network` to the images of `dataset` in batches, and concatenate its outputs."""
    return torch.cat([network(images) for images, *_ in DataLoader(dataset, BATCH_SIZE)])


def create_analysis_run(base_run: Run, suffix: str, analyze_run: Analyzer) -> Run:
    """Return a run that completes `base_run`, and whose result is the output of `analyze_run`."""
    execute = partial(_train_and_analyze, analyze_run=analyze_run)
    return replace(base_run, name=f"{base_run.name}-{suffix}", base_name=base_run.name, execute=execute)


def create_heads_only_run(plus_run: Run, name: str) -> Run:
    """Return a run that evaluates `plus_run` without its readout. The heads equal those of the published method."""
    return replace(create_analysis_run(plus_run, "heads", _evaluate_heads), name=name)


def _train_and_analyze(
    config: RunConfig, run_directory: Path, cache_directory: Path, *, analyze_run: Analyzer
) -> Result:
    training_result = train_run(config, run_directory, cache_directory)
    with fork_seeded_rng(config.seed, "inspection"):
        analysis = analyze_run(CompletedRun(resolve_run(config), run_directory, cache_directory))
    return analysis | {key: training_result[key] for key in ("settings", "versions", "hardware")}


def _evaluate_heads(run: CompletedRun) -> Result:
    accuracy_matrix = torch.zeros(run.task_count, run.task_count, dtype=torch.float64)
    for task in range(1, run.task_count + 1):
        accuracy_matrix[task - 1, :task] = run.evaluate_readouts(task, [None])[0]
    model = run.load_model(run.task_count)
    return {
        "final_accuracy": compute_final_accuracy(accuracy_matrix),
        "final_forgetting": compute_final_forgetting(accuracy_matrix),
        "accuracy_matrix": accuracy_matrix.tolist(),
        "stage_classes": [[model.class_names[class_id] for class_id in head.class_ids] for head in model.stages],
    }
