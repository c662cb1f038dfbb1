"""A training step never blocks on the device. These tests detect the blocking operations on a CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from avalanche_esn_muc.training.metrics import create_default_evaluator
from tests.support import METHODS, CallbackPlugin, make_nc_benchmark, make_strategy, train_strategy

HOST_READ_FUNCTIONS = (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.__array__)
BLOCKING_OPERATORS = ("_local_scalar", "nonzero", "unique", "equal", "masked_select")


class HostSyncDetector(TorchDispatchMode):
    """Record the operators that would block on an accelerator, because their result or its shape depends on values."""

    def __init__(self):
        super().__init__()
        self.is_enabled, self.blocking_calls, self.operator_count = False, [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.is_enabled:
            self.operator_count += 1
            is_indexing = str(operator).startswith(("aten.index.", "aten.index_put"))
            has_mask = is_indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
            if has_mask or any(name in str(operator) for name in BLOCKING_OPERATORS):
                self.blocking_calls.append(operator)
        return operator(*args, **kwargs or {})


class HostCopyDetector(TorchFunctionMode):
    """Record the copies to the host, which are no-ops on a CPU and therefore never reach the dispatcher."""

    def __init__(self, detector):
        super().__init__()
        self.detector, self.host_tensors = detector, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.to and not self.detector.is_enabled and (kwargs or {}).get("non_blocking"):
            # Simulate the transfer of a batch, so that the loader's tensor differs from the one on the device.
            self.host_tensors.append(args[0])
            return result.clone()
        is_host_read = function in HOST_READ_FUNCTIONS or (function is torch.Tensor.to and args[1:] == ("cpu",))
        if self.detector.is_enabled and is_host_read and not any(args[0] is tensor for tensor in self.host_tensors):
            self.detector.blocking_calls.append(function)
        return result


def find_blocking_calls(method, **options):
    detector = HostSyncDetector()
    strategy = make_strategy(method, evaluator=create_default_evaluator, **options)
    strategy.plugins.insert(
        0, CallbackPlugin(before_training_iteration=lambda _: setattr(detector, "is_enabled", True))
    )
    strategy.plugins.append(CallbackPlugin(after_training_iteration=lambda _: setattr(detector, "is_enabled", False)))
    with detector, HostCopyDetector(detector):
        strategy.train(make_nc_benchmark().train_stream)
    assert detector.operator_count > 100
    return detector.blocking_calls


@pytest.mark.parametrize("method", METHODS)
def test_training_step_does_not_synchronize(method):
    assert find_blocking_calls(method) == []


BLOCKING_READS = {
    "item": lambda labels: labels[0].item(),
    "tolist": lambda labels: labels.tolist(),
    "cpu": lambda labels: labels.cpu(),
    "to": lambda labels: labels.to("cpu"),
    "numpy": lambda labels: labels.numpy(),
    "boolean mask": lambda labels: labels[labels > 0],
}


@pytest.mark.parametrize("name", BLOCKING_READS)
def test_detector_reports_blocking_read(name):
    plugin = CallbackPlugin(before_backward=lambda strategy: BLOCKING_READS[name](strategy.mb_y))
    assert find_blocking_calls("esn", plugins=[plugin], train_epochs=1)


def test_labels_modified_by_plugin_are_validated():
    with pytest.raises(ValueError, match=r"classes \[7\]"):
        train_strategy("esn", plugins=[CallbackPlugin(before_forward=lambda strategy: strategy.mb_y.fill_(7))])
