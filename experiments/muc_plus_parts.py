"""Ablations of MUCPlus in 5 tasks, on a validation split of 20% of CIFAR-100's training images."""

from dataclasses import replace
from functools import cache

from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.data.batches import get_targets
from avalanche_esn_muc.models.class_statistics import ClassStatistics, add_images
from avalanche_esn_muc.models.gaussians import GaussianReadout, compensate_drift
from avalanche_esn_muc.models.layer_means import compute_signed_root
from experiments.common.ablation import define_readout_ablation
from experiments.common.analysis import CompletedRun, compute_outputs
from experiments.common.cli import main
from experiments.common.protocols import create_muc_run


def create_readouts(run: CompletedRun, readout: GaussianReadout) -> dict[str, GaussianReadout]:
    """Fit one readout on the last layer's features only, and one without drift compensation."""
    tasks = range(1, run.task_count + 1)
    feature_dim = run.load_model(1).feature_dim

    @cache
    def extract_features(task: int, model_task: int) -> Tensor:
        dataset = run.get_train_dataset(task).eval()
        return compute_signed_root(compute_outputs(run.load_model(model_task).encode_layers, dataset))

    def fit_readout(column_count: int, compensates_drift: bool) -> GaussianReadout:
        statistics = ClassStatistics.create_empty(extract_features(1, 1)[:, :column_count])
        for task in tasks:
            features = extract_features(task, task)[:, :column_count]
            if compensates_drift and task > 1:
                statistics = compensate_drift(statistics, extract_features(task, task - 1)[:, :column_count], features)
            statistics = add_images(statistics, features, get_targets(run.get_train_dataset(task)))
        ablated_readout = readout.refit(statistics, [head.class_ids for head in run.load_model(run.task_count).stages])
        ablated_readout.weight = F.pad(ablated_readout.weight, (0, readout.weight.shape[1] - column_count))
        return ablated_readout

    return {
        "both, without the inner layers": fit_readout(feature_dim, True),
        "both, not following the drift": fit_readout(readout.weight.shape[1], False),
    }


BASE_RUN = replace(
    create_muc_run("muc-plus").create_variant("validation", validation=True),
    short_fields={"epochs": 10, "train_per_class": 250},
)
EXPERIMENT = define_readout_ablation(__doc__, BASE_RUN, create_readouts, size="short")


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
