"""The batched and the vmap implementation of importance, compared with a loop over images."""

import pytest
import torch
from torch import nn

from avalanche_esn_muc.muc.importance import compute_summed_importance
from avalanche_esn_muc.muc.layer_gradients import compute_summed_layer_gradients
from avalanche_esn_muc.muc.model import TaskHeads
from tests.muc.reference import compute_reference_importance

IMAGES = torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class WeightReusingExtractor(nn.Module):
    def __init__(self, reuse_mode):
        super().__init__()
        self.first, self.second, self.reuse_mode = (
            nn.Conv2d(3, 3, 3, padding=1),
            nn.Conv2d(3, 3, 3, padding=1),
            reuse_mode,
        )
        if reuse_mode == "tied":
            self.second.weight = self.first.weight

    def forward(self, images):
        if self.reuse_mode == "channels as batch":
            return self.second(self.first(images.repeat_interleave(2, 0))).mean((2, 3)).view(-1, 2, 3).mean(1)
        values = self.second(self.first(images).tanh())
        if self.reuse_mode == "twice":
            values = self.first(values)
        return values.mean((2, 3)) * (self.first.weight.sum() if self.reuse_mode == "outside" else 1)


def make_conv_extractor(*middle):
    first = nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 0)), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*first, *middle, nn.Conv2d(4, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())


EXTRACTORS = {
    "plain": (make_conv_extractor, True),
    "partly frozen": (lambda: make_conv_extractor(nn.Conv2d(4, 4, 1, groups=2).requires_grad_(False)), True),
    "grouped": (lambda: make_conv_extractor(nn.Conv2d(4, 4, 1, groups=2)), False),
    "group norm": (lambda: make_conv_extractor(nn.GroupNorm(2, 4)), False),
    **{
        reuse_mode: (lambda reuse_mode=reuse_mode: WeightReusingExtractor(reuse_mode), False)
        for reuse_mode in ("tied", "twice", "outside", "channels as batch")
    },
}


@pytest.mark.parametrize("name", EXTRACTORS)
def test_importance_matches_reference_on_both_code_paths(name):
    factory, uses_layer_gradients = EXTRACTORS[name]
    extractor, head, images = factory().double(), TaskHeads(range(4), 3, 2).double(), IMAGES.double()
    extractor(3 * images + 1)
    extractor.eval()
    assert (compute_summed_layer_gradients(extractor, extractor, images) is not None) == uses_layer_gradients
    torch.testing.assert_close(
        compute_summed_importance(extractor, head, images), compute_reference_importance(extractor, head, images)
    )


def test_bfloat16_importance_is_close_to_float32():
    arguments = make_conv_extractor().eval(), TaskHeads(range(4), 3, 2), IMAGES
    actual, expected = (compute_summed_importance(*arguments, precision) for precision in ("bfloat16", "float32"))
    assert all((actual[name] - expected[name]).norm() < 0.05 * expected[name].norm() for name in expected)
