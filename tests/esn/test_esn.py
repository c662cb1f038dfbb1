"""ESN's equations compared with reference implementations, and its model and plugins."""

import math
from collections import Counter

import pytest
import torch
from avalanche.training.plugins import ReplayPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import nn
from torch.nn import functional as F

from avalanche_esn_muc import EnergyAnchorPlugin, ESNModel, TemperaturePoolPlugin
from avalanche_esn_muc.esn.encoder import normalize_tokens
from avalanche_esn_muc.esn.energy import anchor_loss, count_latest_stage_selections, select_stage_by_vote
from avalanche_esn_muc.esn.head import ClassAttentionHead, apply_class_attention, fold_heads
from avalanche_esn_muc.models.heads import enforce_selected_stage, stack_logits
from avalanche_esn_muc.training.metrics import create_silent_evaluator
from tests.support import (
    CallbackPlugin,
    assert_identical,
    copy_state,
    load_images_and_labels,
    make_model,
    make_nc_benchmark,
    make_strategy,
    make_tiny_vit,
    train_strategy,
)

parametrize_seed = pytest.mark.parametrize("seed", range(5))


def apply_reference_block(head, tokens):
    """Apply the unfolded class-attention block to unnormalized tokens."""
    batch, _, embed_dim = tokens.shape
    token = head.token.expand(batch, 1, embed_dim)
    inputs = head.norm1(torch.cat([token, tokens], dim=1))
    query, keys, values = (
        each.view(batch, -1, head.num_attention_heads, embed_dim // head.num_attention_heads).transpose(1, 2)
        for each in (head.q(inputs[:, :1]), head.k(inputs), head.v(inputs))
    )
    weights = (query @ keys.mT / math.sqrt(keys.shape[-1])).softmax(dim=-1)
    token = token + head.proj((weights @ values).transpose(1, 2).reshape(batch, 1, embed_dim))
    return head.classifier(token + head.mlp(head.norm2(token)))[:, 0]


def compute_reference_negative_energy(logits, temperature):
    top = max(logits)
    return top + temperature * math.log(sum(math.exp((logit - top) / temperature) for logit in logits))


def select_reference_stage(stages, temperature):
    negative_energies = [compute_reference_negative_energy(logits, temperature) for logits in stages]
    return negative_energies.index(max(negative_energies))


def make_ragged_logits(seed, images=40):
    """Create logits for stages of 3, 6 and 2 classes, as a padded tensor and as nested lists."""
    torch.manual_seed(seed)
    stages = [torch.randn(images, classes, dtype=torch.float64) for classes in (3, 6, 2)]
    return stack_logits(stages), [[stage[image].tolist() for stage in stages] for image in range(images)]


@parametrize_seed
def test_folded_heads_match_reference_outputs_and_gradients(seed):
    torch.manual_seed(seed)
    num_attention_heads = seed + 1
    embed_dim = 6 * num_attention_heads
    heads = nn.ModuleList(
        ClassAttentionHead(range(n), torch.randn(embed_dim), num_attention_heads) for n in (2, 5, 3)
    ).double()
    for parameter in heads.parameters():
        nn.init.normal_(parameter, std=0.5)
    tokens = (3 * torch.randn(4, 7, embed_dim, dtype=torch.float64) + 1).requires_grad_()
    folded = apply_class_attention(normalize_tokens(tokens), fold_heads(heads, torch.float64))
    reference = stack_logits([apply_reference_block(head, tokens) for head in heads])
    torch.testing.assert_close(folded, reference)
    inputs, direction = [tokens, *heads.parameters()], torch.randn_like(reference)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (folded, reference)))


def test_head_has_three_million_parameters_and_starts_from_class_token():
    head = ClassAttentionHead(range(10), torch.zeros(768), 12)
    assert sum(parameter.numel() for parameter in head.parameters()) == pytest.approx(3.0e6, rel=0.02)
    model = make_model("esn")
    assert model.create_head([0, 1]).token.equal(model.encoder.vit.cls_token[0, 0])


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2}, {"global_pool": "avg"}])
def test_encoder_returns_last_block_tokens_before_final_norm(options):
    vit, images = make_tiny_vit(embed_dim=40, num_heads=5, depth=2, **options), torch.randn(2, 3, 8, 8)
    vit.norm = nn.Identity()
    model = ESNModel(vit, precision="float32").eval()
    expected = F.layer_norm(vit.forward_features(images), [40], eps=1e-6)
    torch.testing.assert_close(model.encode(images).float(), expected, atol=2e-3, rtol=0)
    model.add_head([0, 1])
    assert model(images).shape == (2, 2)


@parametrize_seed
@pytest.mark.parametrize(("form", "sign"), [("paper", 1), ("code", -1)])
def test_anchor_loss_matches_reference(seed, form, sign):
    logits = 4 * torch.randn(6, 5, generator=torch.Generator().manual_seed(seed))
    energies = [-math.log(sum(math.exp(sign * logit) for logit in row)) for row in logits.tolist()]
    expected = sum((energy + 10) ** 2 for energy in energies) / 6
    assert anchor_loss(logits, -10, form).item() == pytest.approx(expected, rel=1e-5)


def test_training_loss_matches_eq_8():
    pairs = []

    def record_difference(strategy):
        head = strategy.model.heads[-1]
        logits = apply_reference_block(head, strategy.model.encoder(strategy.mb_x, "float32").float())
        targets = torch.tensor([head.classes.tolist().index(label) for label in strategy.mb_y])
        expected = F.cross_entropy(logits, targets) + 0.1 * ((10 - (-logits).exp().sum(1).log()) ** 2).mean()
        pairs.append((strategy.loss.item(), expected.item()))

    model = make_model("esn", tokens_per_step=None)
    train_strategy(
        "esn",
        make_nc_benchmark(6, 3, fixed_class_order=[1, 5, 0, 2, 4, 3]),
        model,
        plugins=[CallbackPlugin(before_backward=record_difference)],
    )
    assert [actual for actual, _ in pairs] == pytest.approx([expected for _, expected in pairs], rel=1e-3)


@parametrize_seed
def test_temperature_search_matches_algorithm_1(seed):
    logits, reference = make_ragged_logits(seed)
    candidates = torch.linspace(0.001, 1, 40, dtype=torch.float64)
    expected = [
        sum(select_reference_stage(image, temperature) == 2 for image in reference)
        for temperature in candidates.tolist()
    ]
    assert count_latest_stage_selections(logits, candidates).tolist() == expected


@parametrize_seed
@pytest.mark.parametrize("pool", [[0, 0, 0], [0, 0.001, 0], [0, 0.01, 1], [0.01, 1, 1], [0.001, 0.5, 3]])
def test_vote_selects_mode_and_breaks_ties_by_maximum_logit(seed, pool):
    logits, reference = make_ragged_logits(seed)
    expected = []
    for image in reference:
        votes = Counter(select_reference_stage(image, temperature) for temperature in [t for t in pool if t] or [1])
        expected.append(max(votes, key=lambda stage: (votes[stage], max(image[stage]))))
    assert select_stage_by_vote(logits, torch.tensor(pool, dtype=torch.float64)).tolist() == expected


@parametrize_seed
def test_argmax_is_best_class_of_selected_stage(seed):
    logits, _ = make_ragged_logits(seed)
    stage, rows = torch.randint(3, (40,)), torch.arange(40)
    scores = enforce_selected_stage(logits, stage)
    assert scores.flatten(1).argmax(dim=1).equal(stage * 6 + logits[rows, stage].argmax(dim=1))
    assert scores[rows, stage].equal(logits[rows, stage])


def test_pool_stores_first_best_candidate_after_first_stage():
    benchmark, candidates = make_nc_benchmark(6, 3), [0.9, 0.001, 0.3, 5.0]
    strategy, expected = make_strategy("esn", temperatures=candidates), []
    for stage, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        logits = strategy.model.eval().predict(load_images_and_labels(experience)[0]).logits.tolist()
        expected.append(
            max(candidates, key=lambda t: sum(select_reference_stage(image, t) == stage for image in logits))
        )
    assert strategy.model.temperatures == pytest.approx(expected[1:])


def test_plugins_work_on_supervised_template():
    benchmark, model, losses = make_nc_benchmark(), make_model("esn"), []

    def record_difference(strategy):
        logits = strategy.mb_output[:, model.stages[-1].classes]
        expected = F.cross_entropy(logits, strategy.mb_y % 2) + 0.1 * anchor_loss(logits, -10)
        losses.append(strategy.loss.item() - expected.item())

    strategy = SupervisedTemplate(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
        plugins=[EnergyAnchorPlugin(), TemperaturePoolPlugin(), CallbackPlugin(before_backward=record_difference)],
        train_mb_size=8,
        train_epochs=30,
        evaluator=create_silent_evaluator,
    )
    strategy.train(benchmark.train_stream[0])
    first = copy_state(model.heads[0])
    assert strategy.eval(benchmark.test_stream)["Accuracy_Matrix/eval_phase/test_stream"].tolist() == [[1, 0]]
    strategy.train(benchmark.train_stream[1])
    assert_identical(model.heads[0], first)
    assert len(model.temperatures) == 1 and max(map(abs, losses)) < 1e-4


@pytest.mark.parametrize(("train_prompts", "expected_updates"), [("first", [True, False]), ("every", [True, True])])
def test_prompts_train_in_configured_stages_and_backbone_is_frozen(train_prompts, expected_updates):
    model = ESNModel(
        make_tiny_vit(drop_path_rate=0.5, depth=2), prompts=3, train_prompts=train_prompts, precision="float32"
    )
    backbone, modes, updates = copy_state(model.encoder.vit), set(), []
    recorder = CallbackPlugin(
        before_forward=lambda s: modes.update(module.training for module in model.encoder.vit.modules())
    )
    strategy = make_strategy("esn", model, plugins=[recorder], eval_every=1)
    for experience in make_nc_benchmark().train_stream:
        before = model.encoder.prompts.clone()
        strategy.train(experience)
        updates.append(not model.encoder.prompts.equal(before))
    assert updates == expected_updates and modes == {False}
    assert_identical(model.encoder.vit, backbone)


def test_tokens_are_sampled_in_training_only():
    model, images = make_model("esn", tokens_per_step=2), torch.randn(1, 3, 8, 8)
    assert model.train().encode(images).shape[1] == 2
    assert model.eval().encode(images).shape[1] == 5


def test_wrong_image_size_raises_before_adding_head():
    strategy = make_strategy("esn", ESNModel(make_tiny_vit(img_size=16)))
    with pytest.raises(ValueError, match=r"\(3, 16, 16\).*\n.*train_transform=model.train_transform, eval_transform="):
        strategy.train(make_nc_benchmark().train_stream[0])
    assert len(strategy.model.heads) == 0


def test_old_classes_in_batch_raise_value_error():
    with pytest.raises(ValueError, match="ReplayPlugin"):
        make_strategy("esn", plugins=[ReplayPlugin(10)])
    benchmark = make_nc_benchmark()

    def add_exemplars(strategy):
        strategy.adapted_dataset = strategy.adapted_dataset.concat(benchmark.train_stream[0].dataset)

    with pytest.raises(ValueError, match=r"classes \[0, 1\]"):
        train_strategy("esn", benchmark, plugins=[CallbackPlugin(after_train_dataset_adaptation=add_exemplars)])


def test_backbone_without_timm_feature_api_raises_value_error():
    with pytest.raises(ValueError, match=r"forward_features.*got Conv2d"):
        ESNModel(nn.Conv2d(3, 3, 1))
