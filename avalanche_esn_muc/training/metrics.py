"""The papers' metrics, as functions and as Avalanche metrics."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from operator import length_hint
from statistics import fmean
from typing import Any

import torch
from avalanche.evaluation import GenericPluginMetric, PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.evaluation import default_loggers
from torch import Tensor, nn

from avalanche_esn_muc.data.samples import convert_to_class_ids
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol, StrategyProtocol


def compute_final_accuracy(matrix: Tensor) -> float:
    """Compute the mean accuracy after the last stage.

    Args:
        matrix: Accuracies, shape [num_stages, num_test_experiences]. NaN marks a missing evaluation, and is ignored.
    """
    return float(matrix[-1].nanmean())


def compute_final_forgetting(matrix: Tensor) -> float | None:
    """Compute FF of the ESN tables: best earlier accuracy minus final accuracy, averaged over all stages but the last.

    Accuracies from before a stage was learned are ignored.

    Args:
        matrix: Accuracies, shape [num_stages, num_test_experiences]. NaN marks a missing evaluation.

    Returns:
        The forgetting, or None if no stage has both accuracies or there are fewer test experiences than stages.
    """
    if len(matrix) == 1:
        return 0.0
    if matrix.shape[1] < len(matrix):
        return None
    differences = []
    for stage_index in range(len(matrix) - 1):
        earlier_accuracies, final_accuracy = matrix[stage_index:-1, stage_index], matrix[-1, stage_index]
        if final_accuracy.isfinite() and earlier_accuracies.isfinite().any():
            differences.append(float(earlier_accuracies.nan_to_num(0).max() - final_accuracy))
    return fmean(differences) if differences else None


def compute_forgetting_ratio(accuracies: Tensor, joint_accuracies: Tensor, class_count: int) -> float:
    """Compute the forgetting ratio of Serrà et al. 2018 (MUC, Table 1): 0 equals joint training, and -1 is chance.

    Args:
        accuracies: Accuracies after the latest task, shape [num_tasks].
        joint_accuracies: Accuracies of a network trained jointly on those tasks, shape [num_tasks].
        class_count: The number of classes learned, whose reciprocal is the chance accuracy.
    """
    chance_accuracy = 1 / class_count
    return float(((accuracies - chance_accuracy) / (joint_accuracies - chance_accuracy)).mean() - 1)


def _create_metric_values(
    metric: PluginMetric, strategy: StrategyProtocol[nn.Module], stream_name: str, values: dict[str, Any]
) -> list[MetricValue]:
    return [
        MetricValue(metric, f"{name}/eval_phase/{stream_name}_stream", value, strategy.clock.train_iterations)
        for name, value in values.items()
        if value is not None
    ]


class AccuracyMatrix(PluginMetric):
    """Emit `Accuracy_Matrix`, `Final_Accuracy` and `Final_Forgetting` for each evaluated stream, with any strategy.

    Row i of the emitted matrix holds the latest accuracies after training experience i, and 0 where there was no
    evaluation. The other two metrics ignore such entries.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._stage_count = 0
        self._accuracies: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
        self._stream_names: set[str] = set()

    def result(self, stream: str = "test") -> Tensor:
        """Return the accuracies on `stream`, shape [num_stages, num_experiences], with NaN where not evaluated."""
        entries = self._accuracies[stream]
        column_count = max((column + 1 for _, column in entries), default=0)
        matrix = torch.full((self._stage_count, column_count), torch.nan, dtype=torch.float64)
        for index, accuracy in entries.items():
            matrix[index] = accuracy
        return matrix

    def before_training_exp(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self._stage_count = strategy.clock.train_exp_counter + 1
        if self._stage_count == 1:
            self._accuracies.clear()

    def before_eval(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self._stream_names = set()

    def before_eval_exp(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self._correct_count: Tensor | int = 0
        self._image_count = 0

    def after_eval_iteration(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self._correct_count += _count_correct(strategy)
        self._image_count += len(strategy.mb_y)

    def after_eval_exp(self, strategy: StrategyProtocol[nn.Module]) -> None:
        if self._image_count:
            # An evaluation before any training fills row 0, which the first training experience clears.
            self._stage_count = max(self._stage_count, 1)
            stream_name, column = strategy.experience.origin_stream.name, strategy.experience.current_experience
            self._accuracies[stream_name][self._stage_count - 1, column] = int(self._correct_count) / self._image_count
            self._stream_names.add(stream_name)

    def after_eval(self, strategy: StrategyProtocol[nn.Module]) -> list[MetricValue]:
        metric_values = []
        for stream_name in sorted(self._stream_names):
            matrix = self.result(stream_name)
            values = {
                # The W&B logger fails on NaN.
                "Accuracy_Matrix": matrix.nan_to_num(0),
                "Final_Accuracy": compute_final_accuracy(matrix),
                "Final_Forgetting": compute_final_forgetting(matrix),
            }
            metric_values += _create_metric_values(self, strategy, stream_name, values)
        return metric_values


def get_target_stages(strategy: StagedStrategyProtocol) -> Tensor:
    """Return the ground-truth stage of each image in the evaluation batch.

    It is the only stage that has the image's class. If several have it, it is the stage that was trained on the
    experience with the same index as the test experience.

    Returns:
        Stage indices, shape [batch_size], with -1 where the stage is undefined.
    """
    class_ids = convert_to_class_ids(strategy.mb_y)
    has_class = torch.stack([torch.isin(class_ids, head.classes) for head in strategy.model.stages], dim=1)
    target_stages = torch.where(has_class.sum(dim=1) == 1, has_class.int().argmax(dim=1), -1)
    matching_stage = strategy.stage_of_experience.get(strategy.experience.current_experience)
    trained_count = len(strategy.stage_of_experience)
    # A single test experience for all stages, as in CORe50, does not identify a stage.
    if matching_stage is not None and length_hint(strategy.experience.origin_stream, trained_count) >= trained_count:
        target_stages = torch.where(has_class[:, matching_stage], matching_stage, target_stages)
    return target_stages


class StageAccuracy(PluginMetric):
    """Emit `Stage_Accuracy`: the fraction of images whose ground-truth stage is selected, among those that have one.

    It emits nothing unless the strategy is a `StagedStrategy`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._counts: dict[str, Tensor] = {}

    def result(self, stream: str = "test") -> float | None:
        """Return the stage accuracy on `stream`, or None if no image had a ground-truth stage."""
        correct_count, image_count = self._counts[stream].tolist() if stream in self._counts else (0, 0)
        return correct_count / image_count if image_count else None

    def before_eval(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self.reset()

    def after_eval_iteration(self, strategy: StrategyProtocol[nn.Module]) -> None:
        if isinstance(strategy, StagedStrategyProtocol) and strategy.mb_prediction and strategy.model.stages:
            stream_name, target_stages = strategy.experience.origin_stream.name, get_target_stages(strategy)
            counts = torch.stack([(strategy.mb_prediction.stage == target_stages).sum(), (target_stages >= 0).sum()])
            self._counts[stream_name] = self._counts.get(stream_name, 0) + counts

    def after_eval(self, strategy: StrategyProtocol[nn.Module]) -> list[MetricValue]:
        return [
            value
            for name in self._counts
            for value in _create_metric_values(self, strategy, name, {"Stage_Accuracy": self.result(name)})
        ]


def incremental_metrics() -> list[PluginMetric]:
    """Create the accuracy matrix, final accuracy, final forgetting and stage accuracy for an `EvaluationPlugin`."""
    return [AccuracyMatrix(), StageAccuracy()]


class EpochMean(GenericPluginMetric):
    """A mean over the images of an epoch. Unlike Avalanche's metrics, it does not synchronize the device in each step.

    Args:
        name: The name under which the metric is emitted.
        compute_batch_sum: Returns the sum of the quantity over the current batch, as a scalar tensor.
    """

    def __init__(self, name: str, compute_batch_sum: Callable[[StrategyProtocol[nn.Module]], Tensor]) -> None:
        super().__init__(None, reset_at="epoch", emit_at="epoch", mode="train")
        self.name, self.compute_batch_sum = name, compute_batch_sum
        self.reset()

    def __str__(self) -> str:
        return self.name

    def reset(self) -> None:
        self._total: Tensor | float = 0.0
        self._image_count = 0

    def update(self, strategy: StrategyProtocol[nn.Module]) -> None:
        self._total = self._total + self.compute_batch_sum(strategy).detach()
        self._image_count += len(strategy.mb_y)

    def result(self) -> float:
        return float(self._total) / max(1, self._image_count)


def _count_correct(strategy: StrategyProtocol[nn.Module]) -> Tensor:
    return (strategy.mb_output.argmax(dim=1) == convert_to_class_ids(strategy.mb_y)).sum()


def _sum_loss(strategy: StrategyProtocol[nn.Module]) -> Tensor:
    return strategy.loss.mean() * len(strategy.mb_y)


def create_default_evaluator() -> EvaluationPlugin:
    """Create Avalanche's default evaluator, with `incremental_metrics` added."""
    epoch_metrics = [EpochMean("Top1_Acc_Epoch", _count_correct), EpochMean("Loss_Epoch", _sum_loss)]
    granularity = {"experience": True, "stream": True}
    metrics = epoch_metrics, accuracy_metrics(**granularity), loss_metrics(**granularity), incremental_metrics()
    return EvaluationPlugin(*metrics, loggers=default_loggers)


def create_silent_evaluator() -> EvaluationPlugin:
    """Create an evaluator with `incremental_metrics` and no logger."""
    with warnings.catch_warnings(action="ignore"):
        return EvaluationPlugin(incremental_metrics(), collect_all=False)
