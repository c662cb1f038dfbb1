"""Membership inference, calibration and unknown-class detection of the current and the exact readouts."""

from dataclasses import replace
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from avalanche_esn_muc.benchmarks.splits import merge_classes
from avalanche_esn_muc.evaluation.reliability import describe_reliability
from avalanche_esn_muc.models.gaussians import add_diagonal_loading
from avalanche_esn_muc.models.readout import Readout
from avalanche_esn_muc.models.ridge import RidgeReadout
from avalanche_esn_muc.runs.config import RunConfig
from experiments.common.exact_readouts import fit_exact_gaussians, fit_exact_ridge
from experiments.common.open_set import DATASETS, OpenSetRun, Outputs, create_open_set_run
from experiments.common.protocols import Result

ATTACK_LOADING = 0.01


def compute_auroc(positives: Tensor, negatives: Tensor) -> float:
    return float(roc_auc_score([1] * len(positives) + [0] * len(negatives), torch.cat([positives, negatives])))


def compute_calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    confidence, prediction = probabilities.max(dim=1)
    return describe_reliability(confidence, prediction == labels)["expected_calibration_error"]


def _attack_statistics(run: OpenSetRun, factor: Tensor, outputs: Outputs) -> dict[str, Tensor]:
    """Score each image as a member, given the Cholesky `factor` of a slightly loaded scatter matrix.

    Under such a matrix, the Mahalanobis distance is dominated by the part of a deviation that the matrix does not span.
    """
    readout = run.model.readout
    means = readout.means[torch.searchsorted(readout.class_ids, outputs.labels)]
    deviations = readout.compute_features(outputs.features) - means
    distance, norm = (
        torch.linalg.solve_triangular(factor, deviations.T, upper=False).norm(dim=0),
        deviations.norm(dim=1),
    )
    return {"distance_to_mean": -norm, "distance_to_span": -distance, "relative_distance_to_span": -distance / norm}


def _attack_scores(run: OpenSetRun, readout: Readout, outputs: Outputs) -> dict[str, Tensor]:
    """Score each image as a member from what `predict_with_confidence` returns."""
    probabilities, known_score = _compute_confidence(run, readout, outputs)
    label_probability = probabilities.gather(1, outputs.labels[:, None])[:, 0]
    return {"confidence": probabilities.amax(dim=1), "label_probability": label_probability, "known_score": known_score}


def _compute_confidence(run: OpenSetRun, readout: Readout, outputs: Outputs) -> tuple[Tensor, Tensor]:
    return readout.compute_confidence(outputs.features, run.model.stages, run.compute_scores(readout, outputs))


def _score_known_baselines(run: OpenSetRun, outputs: Outputs) -> dict[str, Tensor]:
    readout = run.model.readout
    inputs, scores = readout.compute_features(outputs.features), run.compute_scores(readout, outputs)
    # The model's scores are shifted by the readout's maximum, which the logit must include.
    logit = scores.amax(dim=1) + F.linear(inputs, readout.weight, readout.bias).amax(dim=1)
    distance = torch.cdist(inputs, readout.means).amin(dim=1)
    return {"maximum_softmax": scores.softmax(dim=1).amax(dim=1), "maximum_logit": logit, "nearest_mean": -distance}


def _compare(positives: dict[str, Tensor], negatives: dict[str, Tensor]) -> dict[str, float]:
    return {name: compute_auroc(values, negatives[name]) for name, values in positives.items()}


def _train(run: OpenSetRun) -> list[tuple[Tensor | None, Tensor, Tensor]]:
    """Train on each stage, and return the pooled features of its images before and after it, and their labels."""
    stages = []
    for images in run.stages:
        old_features = run.compute_outputs(images).features if run.model.stages else None
        run.train([images])
        outputs, pool = run.compute_outputs(images), run.model.readout.pool_features
        stages.append((None if old_features is None else pool(old_features), pool(outputs.features), outputs.labels))
    return stages


def measure_readouts(config: RunConfig, run_directory: Path, cache_directory: Path) -> Result:
    """Train an `OpenSetRun`, and measure its readout and the exact readout of the same features and heads."""
    run = OpenSetRun(config, cache_directory)
    stages, readout = _train(run), run.model.readout
    if isinstance(readout, RidgeReadout):
        pooled_features, labels = (torch.cat([stage[index] for stage in stages]) for index in (1, 2))
        exact = fit_exact_ridge(readout, pooled_features, labels, [head.class_ids for head in run.model.stages])
    else:
        exact = fit_exact_gaussians(stages)
    members, known, unknown = map(
        run.compute_outputs, (merge_classes(run.stages), run.known_images, run.unknown_images)
    )
    last_members = run.compute_outputs(run.stages[-1])
    last_known = run.compute_outputs(run.last_known_images)
    result = run.describe()
    # An attacker can ignore the isotropic part of the scatter.
    for key, (variant, scatter) in {
        "exact": exact,
        "current": (readout, readout.components.T @ readout.components),
    }.items():
        factor = torch.linalg.cholesky(add_diagonal_loading(scatter, ATTACK_LOADING))
        result[key] = run.compute_accuracies(variant, known)
        result[key]["calibration_error"] = compute_calibration_error(
            _compute_confidence(run, variant, known)[0], known.labels
        )
        for name, pair in {"all_stages": (members, known), "last_stage": (last_members, last_known)}.items():
            result[key][name] = {
                "statistics": _compare(*(_attack_statistics(run, factor, outputs) for outputs in pair)),
                "scores": _compare(*(_attack_scores(run, variant, outputs) for outputs in pair)),
            }
    known_scores = [_compute_confidence(run, readout, outputs)[1] for outputs in (known, unknown)]
    acceptance_rates = [float((scores >= readout.get_known_threshold()).float().mean()) for scores in known_scores]
    return result | {
        "known_auroc": compute_auroc(*known_scores),
        "baseline_aurocs": _compare(*(_score_known_baselines(run, outputs) for outputs in (known, unknown))),
        "acceptance_rates": dict(zip(("known", "unknown"), acceptance_rates, strict=True)),
    }


READOUT_RUNS = {
    f"{method_label}, {dataset_label}": replace(
        create_open_set_run(method, dataset).create_variant("readouts"), execute=measure_readouts
    )
    for method_label, method in (("ESNPlus", "esn-plus"), ("MUCPlus", "muc-plus"))
    for dataset_label, dataset in DATASETS.items()
}
"""By row label."""
CIFAR100_RUN = READOUT_RUNS["ESNPlus, CIFAR-100"]
READOUT_RUNS["ESNPlus, CIFAR-100, 5 images per class"] = replace(
    CIFAR100_RUN.create_variant("few", train_per_class=5),
    short_fields=CIFAR100_RUN.short_fields | {"train_per_class": 5},
)
