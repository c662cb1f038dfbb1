"""Packed and folded weights match the direct computation, and are invalidated when the weights change."""

import pickle
from copy import deepcopy

import pytest
import torch

from avalanche_esn_muc.utils.device import has_fast_bfloat16
from tests.support import make_model

IMAGES = torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def make_two_stage_model(precision):
    model = make_model("esn", precision=precision)
    model.add_head([0, 1])
    model.add_head([2, 3, 4])
    return model.eval()


@pytest.mark.skipif(not has_fast_bfloat16(torch.device("cpu")), reason="weights are packed for fast bfloat16 only")
def test_packed_weights_match_autocast(monkeypatch):
    model = make_two_stage_model("bfloat16")
    packed = model.encode(IMAGES)
    assert len(model.encoder._packed_weights._entries) == 4
    monkeypatch.setattr("avalanche_esn_muc.esn.encoder.has_fast_bfloat16", lambda _: False)
    torch.testing.assert_close(packed, model.encode(IMAGES), atol=0.02, rtol=0)


def test_bfloat16_logits_are_close_to_float32():
    actual, expected = (make_two_stage_model(precision).predict(IMAGES).logits for precision in ("bfloat16", "float32"))
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


def modify_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    model.eval()


def double_state(model):
    return {name: 2 * value if value.is_floating_point() else value for name, value in model.state_dict().items()}


MODIFICATIONS = {
    "backbone": lambda model: model.encoder.vit.blocks[0].mlp.fc1.weight.normal_(),
    "head": lambda model: model.heads[0].v.weight.normal_(),
    "new storage": lambda model: setattr(model.heads[1].proj.weight, "data", torch.randn(24, 24)),
    "through .data": modify_through_data,
    "loaded": lambda model: model.load_state_dict(double_state(model)),
    "assigned": lambda model: model.load_state_dict(double_state(model), assign=True),
    "new head": lambda model: model.add_head([0, 1, 2, 3, 4]),
    "precision": lambda model: setattr(model, "precision", "float32"),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
@torch.no_grad()
def test_predictions_reflect_modified_weights(modification):
    model = make_two_stage_model("bfloat16")
    before = model.predict(IMAGES).logits
    MODIFICATIONS[modification](model)
    after = model.predict(IMAGES).logits
    assert not after.equal(before) and after.equal(deepcopy(model).predict(IMAGES).logits)


def test_derived_weights_are_not_pickled_and_work_in_every_grad_mode():
    model = make_two_stage_model("bfloat16")
    size = len(pickle.dumps(model))
    with torch.inference_mode():
        first, inference_mode_model_scores = model(IMAGES), make_two_stage_model("bfloat16")(IMAGES)
    with torch.no_grad():
        second = model(IMAGES)
    assert first.equal(second) and first.equal(inference_mode_model_scores) and first.equal(model(IMAGES))
    assert len(pickle.dumps(model)) == pytest.approx(size, abs=100)
