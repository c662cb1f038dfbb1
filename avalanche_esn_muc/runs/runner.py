"""Training and evaluation of a `RunConfig`, from the start or from its latest checkpoint."""

import logging
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from avalanche_esn_muc.data.batches import get_class_ids
from avalanche_esn_muc.data.token_cache import TokenCache
from avalanche_esn_muc.evaluation.html_elements import write_page
from avalanche_esn_muc.runs import directory
from avalanche_esn_muc.runs.checkpoints import CheckpointPlugin
from avalanche_esn_muc.runs.config import RunConfig
from avalanche_esn_muc.runs.factories import create_model, create_run_benchmark, create_strategy
from avalanche_esn_muc.runs.first_stage_cache import get_first_stage_path
from avalanche_esn_muc.runs.observers import (
    ConfusionPlugin,
    EnergyHistogramPlugin,
    ProgressBarPlugin,
    ReliabilityPlugin,
)
from avalanche_esn_muc.runs.plugin_states import restore_plugin_states, write_plugin_states
from avalanche_esn_muc.runs.report import render_report
from avalanche_esn_muc.runs.resolution import ResolvedRun, resolve_run
from avalanche_esn_muc.runs.results import RunMetrics, create_results
from avalanche_esn_muc.runs.summary import describe_data
from avalanche_esn_muc.serialization.saved_models import save_model
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from avalanche_esn_muc.training.strategy import StagedStrategy
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.device import choose_device, choose_precision
from avalanche_esn_muc.utils.files import write_json
from avalanche_esn_muc.utils.rng import fork_seeded_rng

logger = logging.getLogger(__name__)


def run_training(
    config: RunConfig,
    output_directory: Path,
    *,
    cache_directory: Path | None = None,
    device: str | None = None,
    save_stage_models: bool = False,
) -> dict[str, Any]:
    """Train and evaluate `config`, and write the model, results.json and report.html.

    Args:
        config: The settings of the run.
        output_directory: The run directory. An unfinished run in it resumes, and a finished run is left unchanged.
        cache_directory: A directory that runs share. It stores ESN's tokens and the other methods' first stage.
        device: The torch device. Default: CUDA or MPS if available, otherwise the CPU.
        save_stage_models: Whether to also save the model after stage N in `output_directory/stages/N`.

    Returns:
        The contents of results.json.

    Raises:
        ValueError: If the input is invalid, or `output_directory` is locked or has other content.
    """
    torch_device = distributed.init_distributed(choose_device(device))
    for path in (output_directory, cache_directory):
        if path and path.resolve().is_relative_to(config.data.resolve()):
            raise ValueError(f"{path} is inside the data directory {config.data}, where it would be read as a class")
    format_version = directory.read_format_version(output_directory)
    run = resolve_run(config, format_version)
    directory.validate_run_directory(output_directory, run.settings)
    if format_version == 1:
        logger.info("%s has format 1, which compares the data by file names and sizes only", output_directory)
    if directory.is_run_finished(output_directory):
        if distributed.is_main():
            # Version 0.1.0 deleted them after writing the results, so a kill could leave them.
            directory.delete_checkpoints(output_directory)
        return directory.read_results(output_directory)

    # All input is validated before settings.json is written, so a corrected command can use the same directory.
    with fork_seeded_rng(run.seed, "model"):
        model = create_model(run)
    benchmark = create_run_benchmark(run, model)
    model.class_names = benchmark.class_names
    checkpoint_directory = output_directory / directory.CHECKPOINTS_DIRECTORY_NAME
    first_stage_path = get_first_stage_path(run, cache_directory, choose_precision(model.precision, torch_device))
    checkpointer, histograms = CheckpointPlugin(checkpoint_directory, first_stage_path), EnergyHistogramPlugin()
    confusion, reliability = ConfusionPlugin(), ReliabilityPlugin()
    strategy = create_strategy(
        run,
        model,
        _create_token_cache(cache_directory, checkpoint_directory, torch_device),
        device=torch_device,
        plugins=[checkpointer, ProgressBarPlugin(), histograms, confusion, reliability],
        evaluator=create_silent_evaluator,
    )
    if config.parent_run_directory:
        restore_plugin_states(strategy, config.parent_run_directory)

    with directory.lock_run_directory(output_directory, run.settings):
        # Another rank must not look for the file while rank 0 renames it.
        pending_results = directory.commit_pending_results(output_directory) if distributed.is_main() else None
        if pending_results := distributed.broadcast_object(pending_results):
            return pending_results
        _log_data(run)
        if run.parent:
            _evaluate_learned_experiences(strategy, benchmark.test_stream)
        parent_counts = confusion.pop_counts()
        metrics = checkpointer.load_stage(strategy, benchmark.train_stream)
        distributed.barrier()
        for index, experience in enumerate(benchmark.train_stream):
            if index == metrics.trained_stage_count:
                strategy.train(experience)
                metrics.batch_sizes.append(strategy.train_mb_size)
                metrics.train_seconds.append(checkpointer.stage_seconds)
                if save_stage_models and distributed.is_main():
                    _save_model_and_plugin_states(strategy, directory.get_stage_directory(output_directory, index + 1))
                checkpointer.save_stage(strategy, metrics)
            if index == metrics.evaluated_stage_count:
                _evaluate_stage(strategy, benchmark.test_stream, metrics)
                metrics.energy_histograms = histograms.compute_histograms()
                checkpointer.save_stage(strategy, metrics)
        if not (final_counts := confusion.pop_counts()):
            # The run resumed after its last evaluation.
            _evaluate_learned_experiences(strategy, benchmark.test_stream)
            final_counts = confusion.pop_counts()
        results = create_results(strategy, metrics, run, parent_counts, final_counts) | reliability.compute_bins()
        if distributed.is_main():
            _write_outputs(strategy, results, output_directory)
    return distributed.broadcast_object(results)


def _create_token_cache(cache_directory: Path | None, checkpoint_directory: Path, device: torch.device) -> TokenCache:
    if cache_directory:
        return TokenCache(cache_directory)
    # A resumed run reads its tokens from the checkpoints. A CUDA device encodes faster than a disk can store them.
    return TokenCache() if device.type == "cuda" else TokenCache(checkpoint_directory / "tokens", keep_stages=False)


def _log_data(run: ResolvedRun) -> None:
    for line in describe_data(run):
        logger.info("%s", line)
    if run.parent and "split_seed" not in run.parent.settings:
        held_out_classes = {name for split in run.splits if split.is_automatic for name in split.test}
        if not held_out_classes.isdisjoint(run.parent.class_names):
            warnings.warn(
                "the parent run has format 1, whose automatic split differs: if the data includes the parent's images, "
                "some test images were its training images. Provide a test directory to exclude this.",
                stacklevel=1,
            )


def _get_learned_class_ids(strategy: StagedStrategy) -> set[int]:
    return {class_id for head in strategy.model.stages for class_id in head.class_ids}


def _evaluate_learned_experiences(strategy: StagedStrategy, test_stream: Any) -> dict[str, Any]:
    """Evaluate the experiences that have a learned class, and return the metrics."""
    class_ids = _get_learned_class_ids(strategy)
    experiences = [each for each in test_stream if class_ids.intersection(get_class_ids(each.dataset))]
    return strategy.eval(experiences) if experiences else {}


def _evaluate_stage(strategy: StagedStrategy, test_stream: Any, metrics: RunMetrics) -> None:
    """Append one stage's evaluation to `metrics`. An experience without a learned class is skipped and scores 0."""
    start_time = time.perf_counter()
    values = _evaluate_learned_experiences(strategy, test_stream)
    accuracies = values["Accuracy_Matrix/eval_phase/test_stream"][-1].tolist()
    metrics.accuracy_matrix.append(accuracies + [0.0] * (len(test_stream) - len(accuracies)))
    metrics.stage_accuracies.append(values.get("Stage_Accuracy/eval_phase/test_stream"))
    metrics.eval_seconds.append(time.perf_counter() - start_time)
    percentage = 100 * values["Final_Accuracy/eval_phase/test_stream"]
    learned_ids = _get_learned_class_ids(strategy)
    tested_ids = learned_ids.intersection(class_id for each in test_stream for class_id in get_class_ids(each.dataset))
    message = "After stage %d: %.1f%% accuracy on test images of %d of the model's %d classes"
    logger.info(message, len(strategy.model.heads), percentage, len(tested_ids), len(learned_ids))


def _save_model_and_plugin_states(strategy: StagedStrategy, model_directory: Path) -> None:
    save_model(strategy.model, model_directory)
    write_plugin_states(strategy, model_directory)


def _write_outputs(strategy: StagedStrategy, results: dict[str, Any], output_directory: Path) -> None:
    _save_model_and_plugin_states(strategy, output_directory)
    write_page(output_directory / directory.REPORT_FILENAME, render_report(results))
    write_json(output_directory / directory.PENDING_RESULTS_FILENAME, results)
    directory.commit_pending_results(output_directory)
