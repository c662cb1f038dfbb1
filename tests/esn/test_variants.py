"""The alternative architectures and ablations of the ESN paper."""

from copy import deepcopy

import pytest
import timm
import torch

from avalanche_esn_muc import ESNDERModel, ESNVPTModel, load_model, save_model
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

MODELS = {
    "vpt": lambda: ESNVPTModel(make_tiny_vit(depth=2), prompts=3, precision="float32"),
    "der-vit": lambda: ESNDERModel(make_tiny_vit(), precision="float32"),
    "der-resnet": lambda: ESNDERModel(timm.create_model("test_resnet", num_classes=0), precision="float32"),
}


@pytest.mark.parametrize("name", MODELS)
def test_branch_models_isolate_stages_and_survive_save_and_load(name, tmp_path):
    model, benchmark = MODELS[name](), make_nc_benchmark()
    backbone, strategy = copy_state(model.pretrained), make_strategy("esn", model, train_epochs=30)
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream[0])["Final_Accuracy/eval_phase/test_stream"] >= 0.9
    first = copy_state(model.heads[0])
    strategy.train(benchmark.train_stream[1])
    assert_identical(model.heads[0], first)
    assert_identical(model.pretrained, backbone)
    assert len(model.temperatures) == 1 and len(strategy.cache) == 0
    images, _ = load_images_and_labels(benchmark.test_stream[1])
    scores = model.eval()(images)
    torch.testing.assert_close(model(images[:1]), scores[:1], atol=1e-3, rtol=1e-4)
    save_model(model, tmp_path)
    assert load_model(tmp_path)(images).equal(scores)


def test_fine_tuned_vit_gradients_are_clipped():
    norms = []

    def record_norm(strategy):
        norms.append(torch.nn.utils.get_total_norm([each.grad for each in strategy.model.heads[-1].parameters()]))

    train_strategy("esn", model=MODELS["der-vit"](), plugins=[CallbackPlugin(after_update=record_norm)])
    assert max(norms) == pytest.approx(1, abs=1e-4)


def test_vpt_uses_separate_prompts_per_block():
    model, images = MODELS["vpt"]().eval(), torch.randn(2, 3, 8, 8)
    model.add_head([0, 1])
    vit, head = model.backbone, model.heads[0]
    tokens = torch.cat([vit.cls_token.expand(2, 1, -1), vit.patch_embed(images)], dim=1) + vit.pos_embed
    for block, prompts in zip(vit.blocks, head.prompt_tokens, strict=True):
        # Attention is invariant to the position of the prompts.
        tokens = block(torch.cat([prompts.expand(2, 3, -1), tokens], dim=1))[:, 3:]
    torch.testing.assert_close(model(images), head.classifier(vit.norm(tokens)[:, 0]))


def test_shared_block_keeps_training_while_old_classifiers_are_frozen(tmp_path):
    model, benchmark = make_model("esn", share_block=True), make_nc_benchmark()
    strategy = make_strategy("esn", model)
    strategy.train(benchmark.train_stream[0])
    before = deepcopy(model.heads[0])
    strategy.train(benchmark.train_stream[1])
    assert_identical(model.heads[0].classifier, before.classifier)
    assert not model.heads[0].v.weight.equal(before.v.weight)
    save_model(model, tmp_path)
    for each in (model, load_model(tmp_path)):
        assert each.heads[0].token is each.heads[1].token and each.heads[0].mlp is each.heads[1].mlp
