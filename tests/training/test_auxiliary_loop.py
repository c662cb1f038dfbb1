"""The optimization loop of the auxiliary training phases."""

import pytest
import torch

from avalanche_esn_muc.training.auxiliary_loop import minimize_loss


def test_steps_follow_schedule_and_leave_no_gradients():
    parameter, other_parameter = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    # A gradient from earlier training must not affect the first step.
    parameter.grad = torch.tensor(100.0)
    minimize_loss(
        lambda target: other_parameter * (parameter - target) ** 2,
        [3.0, -1.0, 2.0],
        optimizer=torch.optim.SGD([parameter], 0.1),
        compute_lr_factor=lambda step: 1 / (step + 1),
        step_count=3,
        description="Testing",
    )
    expected = 1.0
    for learning_rate, target in [(0.1, 3.0), (0.1 / 2, -1.0), (0.1 / 3, 2.0)]:
        expected -= learning_rate * 2 * (expected - target)
    assert parameter.item() == pytest.approx(expected)
    assert parameter.grad is None and other_parameter.grad is None
