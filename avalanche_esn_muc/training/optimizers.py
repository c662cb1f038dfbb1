"""Optimizers across stages: creation, reset, pickling and learning rate schedules."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from pkgutil import resolve_name

from avalanche.core import BasePlugin
from avalanche.training.plugins import LRSchedulerPlugin
from torch import nn
from torch.optim import SGD, Optimizer

type Schedule = Callable[[float], float]
"""Maps the completed fraction of a stage, in [0, 1), to a multiplier of the learning rate."""


def create_sgd(parameters: Iterable[nn.Parameter], learning_rate: float, *, fused: bool = False) -> SGD:
    """Create SGD with the momentum (0.9) and weight decay (5e-4) of both papers.

    Args:
        parameters: The parameters to optimize. May be empty.
        learning_rate: The initial learning rate.
        fused: Whether to use the fused kernel. It is faster, but fails if a parameter receives its first gradient in a
            later step than the others.
    """
    groups = [{"params": list(parameters)}]
    return SGD(groups, lr=learning_rate, momentum=0.9, weight_decay=5e-4, foreach=not fused, fused=fused)


def compute_cosine_factor(progress_fraction: float) -> float:
    """Return the multiplier of a cosine schedule that decays from 1 to 0."""
    return (1 + math.cos(math.pi * progress_fraction)) / 2


def compute_multistep_factor(progress_fraction: float, milestones: Sequence[float]) -> float:
    """Return the multiplier of a schedule that divides by 10 at each fraction in `milestones`."""
    return 0.1 ** sum(progress_fraction >= milestone for milestone in milestones)


def reset_optimizer(optimizer: Optimizer, model: nn.Module, heads: Iterable[nn.Module]) -> None:
    """Clear the state of `optimizer`, and add the trainable parameters of `model` that it lacks.

    New parameters of `heads` are added to the group of the earlier heads, or else to an empty group, or else to the
    first group. Other new parameters are added to the first group.
    """
    optimizer.state.clear()
    groups = optimizer.param_groups
    registered_parameters = {parameter for group in groups for parameter in group["params"]}
    head_parameters = {parameter for head in heads for parameter in head.parameters()}
    head_groups = [group for group in groups if not head_parameters.isdisjoint(group["params"])]
    head_groups += [group for group in groups if not group["params"]] + groups
    for parameter in model.parameters():
        if parameter not in registered_parameters and (parameter.requires_grad or parameter in head_parameters):
            (head_groups if parameter in head_parameters else groups)[0]["params"].append(parameter)


def pickle_by_name(optimizer: Optimizer) -> None:
    """Make this instance pickle its class by name, which Avalanche's `save_checkpoint` requires.

    `torch.optim` hides its submodules, so dill cannot find the class, tries to pickle it by value, and fails.
    """
    optimizer_class = type(optimizer)
    if optimizer_class.__module__.startswith("torch.optim."):
        name = f"{optimizer_class.__module__}:{optimizer_class.__qualname__}"
        vars(optimizer)["__reduce_ex__"] = lambda protocol: (_create_uninitialized, (name,), optimizer.__getstate__())


def _create_uninitialized(class_name: str) -> object:
    return object.__new__(resolve_name(class_name))


class StageLRScheduler:
    """Scale the learning rates of `optimizer` by `schedule` during one stage, then restore them.

    Scaling is disabled if `optimizer` has an `LRScheduler`, or once other code modifies `param_group["lr"]`. The
    scheduler of an `LRSchedulerPlugin` in `plugins` that resets after each experience is restored from its
    `state_dict`, because the plugin's own reset is incomplete for `LinearLR`, `SequentialLR` and warm restarts.
    """

    def __init__(self, optimizer: Optimizer, schedule: Schedule, plugins: Sequence[BasePlugin]) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.initial_lrs = self.expected_lrs = self._get_lrs()
        # Every torch scheduler adds this key to the parameter groups.
        self.has_user_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
        self.is_enabled = not self.has_user_scheduler
        self.scheduler_states = [
            (plugin.scheduler, deepcopy(plugin.scheduler.state_dict()))
            for plugin in plugins
            if isinstance(plugin, LRSchedulerPlugin)
            if plugin.reset_scheduler and plugin.reset_lr and not plugin.first_exp_only
        ]

    def update(self, progress_fraction: float) -> None:
        """Set the learning rates for the step at `progress_fraction` of the stage."""
        self.is_enabled = self.is_enabled and self._get_lrs() == self.expected_lrs
        if self.is_enabled:
            self.expected_lrs = [learning_rate * self.schedule(progress_fraction) for learning_rate in self.initial_lrs]
            self._set_lrs(self.expected_lrs)

    def restore(self) -> None:
        """Restore the learning rates and the schedulers to their state at the start of the stage."""
        for scheduler, state in self.scheduler_states:
            scheduler.load_state_dict(state)
        if self.scheduler_states or not self.has_user_scheduler:
            self._set_lrs(self.initial_lrs)

    def _get_lrs(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_lrs(self, learning_rates: Sequence[float]) -> None:
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=False):
            group["lr"] = learning_rate
