"""The readouts of ESNPlus and MUCPlus, compared with reference implementations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.training.templates import SupervisedTemplate
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from torch import nn

from avalanche_esn_muc import GaussianPlugin, MUCModel, RidgePlugin, load_model, save_model
from avalanche_esn_muc.models import gaussians, layer_means, readout, ridge
from avalanche_esn_muc.models.heads import MASKED_LOGIT
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.models.support import estimate_statistics, make_clusters
from tests.support import (
    CallbackPlugin,
    assert_identical,
    load_images_and_labels,
    make_benchmark,
    make_model,
    make_nc_benchmark,
    make_strategy,
    make_tiny_extractor,
    train_strategy,
)

parametrize_method = pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
parametrize_seed = pytest.mark.parametrize("seed", range(4))


def solve_reference_ridge(features, labels):
    counts = np.bincount(labels)
    targets = np.eye(len(counts))[labels] * np.sqrt(counts[counts > 0].mean() / np.maximum(counts, 1))
    alpha = ridge.RIDGE_ALPHA + ridge.RELATIVE_JITTER * float(features.square().sum())
    return Ridge(alpha, fit_intercept=False).fit(features.double().numpy(), targets).coef_


def get_head_classes(model):
    return [head.class_ids for head in model.stages]


def load_format_1_model(method):
    directory = Path(__file__).parents[1] / "saved" / f"{method}-format-1"
    return load_model(directory, make_tiny_extractor() if method == "muc-plus" else None)


@parametrize_seed
def test_ridge_weights_match_regression_on_the_images(seed, exact_statistics):
    torch.manual_seed(seed)
    features, labels = make_clusters([1, 0, 30, 7, 12], 20, noise=0.3 * 2**seed)
    expected = solve_reference_ridge(features, labels)[[0, 2, 3, 4]]
    np.testing.assert_allclose(ridge.solve_ridge(estimate_statistics(features, labels)), expected, atol=1e-9)


def test_residual_scatter_adds_to_the_ridge_penalty():
    statistics = estimate_statistics(*make_clusters([20, 20], 12))
    gram = statistics.compute_scatter() + 20 * statistics.means.T @ statistics.means
    expected = torch.linalg.solve(gram + ridge.RIDGE_ALPHA * torch.eye(12), 20 * statistics.means.T).T
    torch.testing.assert_close(ridge.solve_ridge(statistics), expected, atol=1e-4, rtol=0)


def test_small_class_stores_random_features_of_its_mean_direction_only():
    projection, labels = torch.randn(200, 400), torch.tensor([0] + [1] * 3 + [2] * 4)
    features = ridge.project_random_features(torch.randn(8, 200) + 1, torch.zeros(200), projection)
    statistics = estimate_statistics(features, labels)
    means = ridge.smooth_small_class_means(statistics, projection)
    torch.testing.assert_close(means[[0, 2]], statistics.means[[0, 2]], atol=1e-4, rtol=0)
    direction = features[1:4, :200].mean(dim=0)
    samples = direction @ projection + (1 - direction.square().sum()).sqrt() * torch.randn(20_000, 400)
    expected = (samples.abs().mean(dim=0) - ridge.HALF_NORMAL_MEAN) / ridge.HALF_NORMAL_STD / 20
    torch.testing.assert_close(means[1], torch.cat([direction, expected]), atol=2e-3, rtol=0)


def test_features_are_direction_and_standardized_projections():
    tokens, center, projection = torch.randn(3, 5, 4), torch.randn(8), torch.randn(8, 20_000)
    for image, actual in zip(
        tokens, ridge.project_random_features(ridge.pool_tokens(tokens), center, projection), strict=True
    ):
        offset = torch.cat([image[0], image.mean(dim=0)]) - center
        magnitudes = (offset @ projection / offset.norm()).abs()
        torch.testing.assert_close(actual[:8], offset / offset.norm())
        torch.testing.assert_close(
            actual[8:] * 20_000**0.5, (magnitudes - magnitudes.mean()) / magnitudes.std(), atol=0.1, rtol=0
        )


@pytest.mark.parametrize("stages", [[[7, 2, 11], [0, 4]], [[0, 1], [1, 2, 3], [0, 5]]], ids=["scattered", "repeated"])
def test_incremental_ridge_matches_joint_regression(stages, exact_statistics):
    benchmark = make_benchmark(stages)
    model = train_strategy("esn-plus", benchmark).model.eval()
    images, labels = (
        torch.cat(parts) for parts in zip(*map(load_images_and_labels, benchmark.train_stream), strict=True)
    )
    features = model.readout.compute_features(model.encode(images))
    outputs = features @ torch.tensor(solve_reference_ridge(features.detach(), labels)).float().T
    prediction = model.predict(images)
    expected = torch.full_like(outputs, -torch.inf)
    for stage, head in enumerate(model.stages):
        head_scores = model.readout.head_weight * prediction.logits[:, stage, : len(head.classes)]
        expected[:, head.classes] = expected[:, head.classes].maximum(
            ridge.SCORE_SCALE * outputs[:, head.classes] + head_scores
        )
    torch.testing.assert_close(prediction.scores.softmax(dim=1), expected.softmax(dim=1), atol=1e-3, rtol=0)


@parametrize_seed
def test_gaussian_readout_matches_log_densities_and_whitened_projections(seed, exact_statistics):
    torch.manual_seed(seed)
    features, labels = make_clusters([1, 9, 4, 20], 6)
    classifier = gaussians.GaussianReadout({}).refit(estimate_statistics(features, 3 * labels), [[0, 3], [6, 9]])
    means = [features[labels == label].mean(dim=0) for label in range(4)]
    scatter = sum(torch.outer(x - means[y], x - means[y]) for x, y in zip(features, labels, strict=True))
    shrinkage, spherical = (6 / 34) ** 2, scatter.trace() / 6 * torch.eye(6)
    covariance = (scatter + (shrinkage + gaussians.MIN_LOADING) * spherical) / 34 / (1 + shrinkage)
    densities = torch.tensor(np.stack([multivariate_normal(mean, covariance).logpdf(features) for mean in means])).T
    scores = (features @ classifier.weight.T + classifier.bias) / gaussians.SCORE_SCALE
    torch.testing.assert_close(scores.log_softmax(dim=1), densities.log_softmax(dim=1))
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    inputs, centers = (
        (rows - sum(means) / 4) @ eigenvectors / eigenvalues.sqrt() for rows in (features, torch.stack(means))
    )
    variance = densities.var(dim=1, correction=0, keepdim=True) + centers.square().sum() / 4**3
    projections = inputs @ nn.functional.normalize(centers, dim=1).T
    expected = (densities - densities.mean(dim=1, keepdim=True)) / variance.sqrt(), projections.amax(dim=1)
    torch.testing.assert_close(classifier.compute_confidence_terms(features), expected)


@parametrize_seed
def test_drift_compensation_recovers_noisy_affine_map(seed):
    torch.manual_seed(seed)
    (old, labels), new = make_clusters([20_000] * 3, 5), 2 * torch.randn(60_000, 5).double() + 1
    matrix, shift = torch.randn(2, 5, 5).double()

    def apply_drift(features):
        return features @ matrix + shift[0] + 0.7 * torch.randn_like(features)

    actual = gaussians.compensate_drift(estimate_statistics(old, labels), new, apply_drift(new))
    expected = estimate_statistics(apply_drift(old), labels)
    torch.testing.assert_close(actual.means, expected.means, atol=0.04, rtol=0)
    torch.testing.assert_close(actual.compute_scatter() / 60_000, expected.compute_scatter() / 60_000, atol=0.1, rtol=0)


def test_added_scatter_matches_leave_one_out_residuals():
    before, after = torch.randn(2, 9, 12).double()
    penalty = before.var(dim=0, correction=0).mean() * 9 * (gaussians.DRIFT_LOADING * 12 / 9 + gaussians.MIN_LOADING)
    errors = (after - before).numpy() - cross_val_predict(Ridge(float(penalty)), before, after - before, cv=9)
    point = estimate_statistics(before[:1].expand(18, -1), torch.zeros(18).long())
    actual = gaussians.compensate_drift(point, before, after).residual_scatter
    assert float(actual) == pytest.approx(2 * (errors**2).sum() / 12)


def test_layer_means_match_convolution_inputs(monkeypatch):
    layers = nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Conv2d(5, 2, 6), nn.Flatten()
    model, images = MUCModel(nn.Sequential(*layers), 2, precision="float32"), torch.randn(4, 3, 8, 8)
    means = torch.cat([images.mean(dim=(2, 3)), model.extractor[:2](images).mean(dim=(2, 3))], dim=1)
    torch.testing.assert_close(model.encode_layers(images), torch.cat([model.extractor(images), means], dim=1))
    monkeypatch.setattr(layer_means, "MAX_MEAN_COUNT", 3)
    torch.testing.assert_close(model.encode_layers(images)[:, 2:], means[:, ::3])
    assert MUCModel(nn.Flatten(), 192).encode_layers(images).equal(images.flatten(1))
    roots = layer_means.compute_signed_root(torch.tensor([-4.0, 0.0, 9.0]))
    assert roots.tolist() == pytest.approx([-2, 0, 3], abs=1e-3)


def test_zero_drift_leaves_gaussians_unchanged():
    old, new = estimate_statistics(*make_clusters([3, 3], 40)), torch.randn(2, 40).double()
    torch.testing.assert_close(gaussians.compensate_drift(old, new, new), old)


def test_plugin_compensates_drift_with_current_task_images():
    benchmark, strategy, features_by_task = make_nc_benchmark(), make_strategy("muc-plus"), []
    (first, labels), (second, _) = map(load_images_and_labels, benchmark.train_stream)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        with torch.no_grad():
            features_by_task.append(
                [
                    strategy.model.readout.compute_features(strategy.model.eval().forward_features(images))
                    for images in (first, second)
                ]
            )
    expected = gaussians.compensate_drift(
        estimate_statistics(features_by_task[0][0], labels), features_by_task[0][1], features_by_task[1][1]
    )
    torch.testing.assert_close(strategy.model.readout.means[:2], expected.means)


@parametrize_method
def test_readout_separates_all_stages_and_leaves_heads_unchanged(method):
    benchmark = make_nc_benchmark(6, 3)
    strategy = train_strategy(method, benchmark)
    assert strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"] == 1
    strategy.model.readout = None
    assert_identical(
        strategy.model, train_strategy({"esn-plus": "esn", "muc-plus": "muc-lwf"}[method], benchmark).model
    )


@parametrize_method
def test_single_image_classes_are_learned(method):
    benchmark = make_benchmark([[0, 1], [2, 3]], per_class=1)
    model = train_strategy(method, benchmark).model.eval()
    images, labels = load_images_and_labels(benchmark.train_stream[1])
    assert model(images).isfinite().all() and model(images).argmax(dim=1).equal(labels)


@parametrize_method
@pytest.mark.parametrize(
    "stages", [[[0, 1, 2], [3]], [[0, 1, 2], [1]], [[0], [1], [2]]], ids=["new", "known", "only single classes"]
)
def test_stage_of_one_class_is_learned_and_keeps_the_other_classes(method, stages):
    benchmark = make_benchmark(stages)
    model = train_strategy(method, benchmark).model.eval()
    assert model.readout.counts.sum() == 12 * sum(map(len, stages))
    for images, labels in map(load_images_and_labels, benchmark.test_stream):
        scores = model(images)
        assert scores.argmax(dim=1).equal(labels)
    classifier = model.stages[-1].main if method == "muc-plus" else model.stages[-1].classifier
    classifier.bias.data += 100
    torch.testing.assert_close(model.eval()(images), scores)


def test_task_of_one_class_leaves_the_extractor_unchanged():
    before, after = (train_strategy("muc-plus", make_benchmark(stages)).model for stages in ([[0, 1]], [[0, 1], [2]]))
    assert_identical(after.extractor, before.extractor)


def test_readout_size_is_independent_of_class_ids():
    unfitted = ridge.RidgeReadout.create_unfitted(torch.zeros(8), torch.randn(8, 16))
    features, labels = torch.randn(20, 8), torch.arange(20) % 2
    shapes = [
        [buffer.shape for buffer in unfitted.add_stage(None, features, labels * last, [[0, last]]).buffers()]
        for last in (1, 20_000, 10**6)
    ]
    assert shapes[0] == shapes[1] == shapes[2]


def test_large_stage_is_added_in_chunks_and_validated_on_one_fold(monkeypatch):
    monkeypatch.setattr(readout, "IMAGE_CHUNK_SIZE", 64)
    monkeypatch.setattr(readout, "MIN_HELD_OUT_COUNT", 20)
    monkeypatch.setattr(readout, "MAX_FOLD_SIZE", 20)
    features, labels = make_clusters([100, 100], 5)
    classifier = gaussians.GaussianReadout({}).add_stage(None, features.float(), labels, [[0, 1]])
    torch.testing.assert_close(classifier.means, features.view(2, 100, 5).mean(dim=1).float())
    assert classifier.held_out_counts.tolist() == [10, 10]


@parametrize_method
def test_removed_class_has_no_row_in_any_buffer(method):
    benchmark = make_benchmark([[0, 1, 2], [1], [3, 4]])
    model = train_strategy(method, benchmark).model.eval()
    edited = model.readout.remove_classes([1], get_head_classes(model))
    assert edited.class_ids.tolist() == edited.calibrated_class_ids.tolist() == [0, 2, 3, 4]
    for name in ("means", "counts"):
        torch.testing.assert_close(edited.get_buffer(name), model.readout.get_buffer(name)[[0, 2, 3, 4]])
    images, labels = load_images_and_labels(benchmark.test_stream[2])
    logits, _ = edited.compute_confidence_terms(edited.compute_features(model.forward_features(images)))
    assert logits.shape[1] == 4 and (logits.argmax(dim=1) + 1).equal(labels)
    for class_ids in ([7], range(5)):
        with pytest.raises(ValueError, match="some, but not all"):
            model.readout.remove_classes(class_ids, get_head_classes(model))


@parametrize_method
def test_format_1_statistics_are_reduced_by_the_next_stage_and_by_removal(method, tmp_path):
    model = load_format_1_model(method)
    old_readout, class_count = model.readout, model.num_classes
    edited = old_readout.remove_classes([0], get_head_classes(model))
    train_strategy(method, make_benchmark([[class_count]]), model)
    model.class_names.append("new")
    save_model(model, tmp_path)
    assert_identical(load_model(tmp_path, make_tiny_extractor() if method == "muc-plus" else None), model)
    old_means = old_readout.means if method == "muc-plus" else old_readout.sums / old_readout.counts[:, None]
    torch.testing.assert_close(model.readout.means[:-1], old_means)
    torch.testing.assert_close(edited.means, old_means[1:])
    for new_readout in (model.readout, edited):
        assert not {"gram", "scatter"} & new_readout.state_dict().keys()
        assert len(new_readout.components) <= 3


def test_format_1_statistics_convert_to_the_within_class_scatter(exact_statistics):
    features, labels = make_clusters([10] * 3, 4)
    rows = estimate_statistics(features, labels)
    class_ids = torch.tensor([0, 5, 0])
    expected = estimate_statistics(features, class_ids[labels])
    one_hot_labels = nn.functional.one_hot(class_ids[labels]).double()
    sums = {"gram": features.T @ features, "sums": one_hot_labels.T @ features, "counts": one_hot_labels.sum(dim=0)}
    row_statistics = {"means": rows.means, "scatter": rows.compute_scatter(), "images": rows.counts.sum()}
    for actual in (
        ridge.RidgeReadout(sums).migrate_statistics(class_ids),
        gaussians.GaussianReadout(row_statistics).migrate_statistics(class_ids),
    ):
        torch.testing.assert_close((*actual[:3], actual.compute_scatter()), (*expected[:3], expected.compute_scatter()))


@parametrize_method
def test_unlearned_class_is_never_predicted(method):
    model = train_strategy(method, make_benchmark([[7, 2, 11], [1, 4]])).model.eval()
    scores = model(30 * torch.randn(20, 3, 8, 8))
    assert (scores[:, [1, 2, 4, 7, 11]] > MASKED_LOGIT).all() and (scores[:, [0, 3]] == MASKED_LOGIT).all()


@parametrize_method
def test_retried_stage_is_not_counted_twice(method):
    benchmark, divisors = make_nc_benchmark(), [1, 0, 1]
    strategy = make_strategy(method, plugins=[CallbackPlugin(after_training_exp=lambda _: 1 / divisors.pop())])
    with pytest.raises(ZeroDivisionError):
        strategy.train(benchmark.train_stream)
    strategy.train(benchmark.train_stream[1])
    assert_identical(strategy.model, train_strategy(method).model)


@pytest.mark.parametrize(("published", "method"), [("esn", "esn-plus"), ("muc-lwf", "muc-plus")])
def test_stages_without_statistics_raise_and_model_is_unchanged(published, method):
    model = train_strategy(published).model
    with pytest.raises(ValueError, match="without class statistics"):
        train_strategy(method, make_benchmark([[4, 5]]), model)
    assert_identical(model, train_strategy(published).model)


@parametrize_method
def test_readout_is_removed_with_its_heads(method):
    model = train_strategy(method).model
    model.truncate_heads(1)
    model.add_head([8, 9])
    assert model.readout is None
    model = train_strategy(method).model
    model.load_state_dict(make_model(method).state_dict())
    assert model.readout is None


def test_encoder_is_trainable_in_first_stage_only():
    assert train_strategy("esn-plus", model=make_model("esn", prompts=2)).model.has_readout
    with pytest.raises(ValueError, match="must be frozen"):
        train_strategy("esn-plus", model=make_model("esn", prompts=2, train_prompts="every"))


@pytest.mark.parametrize(
    ("stages", "weight"),
    [([[0, 1]], 0.25), ([[0, 1], [2, 3]], 0.25), ([[0, 1]] * 3, 1), ([[0, 1, 2], [1, 2, 3]], 0.25 + 0.75 / 2)],
)
def test_head_weight_increases_with_class_overlap(stages, weight):
    assert train_strategy("esn-plus", make_benchmark(stages, per_class=50)).model.readout.head_weight == weight


def test_head_weight_is_bounded_by_the_images_per_class_and_head():
    readout = train_strategy("esn-plus", make_benchmark([[0, 1]] * 3, per_class=4)).model.readout
    assert readout.head_weight.item() == pytest.approx(0.08)


def test_muc_plus_requires_no_ood_data():
    model = train_strategy("muc-plus", ood_data=None).model
    assert model.has_readout and model.side_classifiers == 0


@parametrize_method
def test_plugins_work_on_supervised_template(method):
    benchmark, model = make_nc_benchmark(), make_model(method)
    plugins = [RidgePlugin(32) if method == "esn-plus" else GaussianPlugin()]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"train_mb_size": 8, "evaluator": create_silent_evaluator}
    SupervisedTemplate(model=model, optimizer=optimizer, plugins=plugins, **options).train(benchmark.train_stream)
    for images, labels in map(load_images_and_labels, benchmark.test_stream):
        assert model.eval()(images).argmax(dim=1).equal(labels)
