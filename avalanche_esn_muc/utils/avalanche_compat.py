"""Every use of a private Avalanche name, behind public ones. Review this module when upgrading Avalanche."""

from copy import copy
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.transforms import TupleTransform
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate


class ExtensibleTemplate(SupervisedTemplate):
    """A `SupervisedTemplate` whose private steps can be overridden and called under public names.

    Avalanche calls each private step, which delegates to the public method, whose default is Avalanche's own step.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Avalanche wraps each constructor to warn about positional arguments and assign surplus ones to keyword-only
        # parameters. The wrapper of SupervisedTemplate still reports unknown keyword arguments.
        constructor = cls.__init__
        super().__init_subclass__(**kwargs)
        cls.__init__ = constructor  # type: ignore[method-assign]

    def _unpack_minibatch(self) -> None:
        self.transfer_minibatch()

    def _before_training_exp(self, **kwargs: Any) -> None:
        self.start_stage(**kwargs)

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        self.train_stage(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        self.finish_stage(**kwargs)

    def _before_training_iteration(self, **kwargs: Any) -> None:
        self.start_iteration(**kwargs)

    def _after_training_iteration(self, **kwargs: Any) -> None:
        self.finish_iteration(**kwargs)

    def transfer_minibatch(self) -> None:
        """Move `mbatch` to `device`."""
        super()._unpack_minibatch()

    def start_stage(self, **kwargs: Any) -> None:
        """Adapt the dataset, the model and the optimizer to `experience`, then trigger `before_training_exp`."""
        self._stop_training = False
        super()._before_training_exp(**kwargs)

    def train_stage(self, **kwargs: Any) -> None:
        """Run the epochs of `experience`."""
        super()._train_exp(self.experience, **kwargs)

    def finish_stage(self, **kwargs: Any) -> None:
        """Trigger `after_training_exp`."""
        super()._after_training_exp(**kwargs)

    def start_iteration(self, **kwargs: Any) -> None:
        """Trigger `before_training_iteration`."""
        super()._before_training_iteration(**kwargs)

    def finish_iteration(self, **kwargs: Any) -> None:
        """Trigger `after_training_iteration`."""
        super()._after_training_iteration(**kwargs)

    def trigger_plugin(self, plugin: Any, hook_name: str, /, **kwargs: Any) -> None:
        """Trigger the hook `hook_name` on `plugin` only. As in Avalanche, a plugin may omit any hook."""
        if hasattr(plugin, hook_name):
            getattr(plugin, hook_name)(self, **kwargs)

    def run_epoch(self, **kwargs: Any) -> bool:
        """Run one epoch between its hooks. Return False, without training, if a plugin has called `stop_training`."""
        self._before_training_epoch(**kwargs)
        if self._stop_training:
            return False
        self.training_epoch(**kwargs)
        self._after_training_epoch(**kwargs)
        return True

    def resolve_loader_options(self, **options: Any) -> dict[str, Any]:
        """Return `options` for a `DataLoader`, with Avalanche's defaults added."""
        resolved_options: dict[str, Any] = self._obtain_common_dataloader_parameters(**options)
        return resolved_options


def get_criterion(template: Any) -> Any:
    """Return the loss function that `template` and the stock plugins call."""
    return template._criterion


def set_criterion(template: Any, criterion: Any) -> None:
    """Replace the loss function that `template` and the stock plugins call."""
    template._criterion = criterion


def replace_dataset(experience: Any, dataset: AvalancheDataset) -> Any:
    """Return a shallow copy of `experience` that has `dataset`."""
    clone = copy(experience)
    clone._dataset = dataset
    return clone


def allow_loggers_on_all_ranks() -> None:
    """Remove the check that makes Avalanche's loggers raise when they are constructed on a rank other than 0."""
    del BaseLogger.__init__


def detach_image_transforms(dataset: Any) -> tuple[AvalancheDataset, list[Any]] | None:
    """Separate an Avalanche dataset from the image transforms of its current group, without modifying it.

    Returns:
        A copy of `dataset` without image transforms, and those transforms in the order of application. None if
        `dataset` is not a standard Avalanche dataset, if its concatenated parts have different transforms, or if a
        transform may modify more than the image.
    """
    if not isinstance(dataset, AvalancheDataset) or not type(dataset).__getitem__.__module__.startswith("avalanche."):
        return None
    clone = dataset._shallow_clone_dataset()
    transforms = _pop_image_transforms(clone._flat_data, clone._flat_data._transform_groups.current_group)
    return None if transforms is None else (clone, transforms)


def _pop_image_transforms(node: Any, group_name: str) -> list[Any] | None:
    """Remove and return the image transforms of a cloned `node` of the dataset tree, cloning its descendants."""
    node._datasets = [child._shallow_clone_dataset() if _has_transforms(child) else child for child in node._datasets]
    chains = [_pop_image_transforms(child, group_name) if _has_transforms(child) else [] for child in node._datasets]
    chain = chains[0]
    if chain is None or any(other_chain != chain for other_chain in chains):
        return None
    for groups in (node._frozen_transform_groups, node._transform_groups):
        if type(groups[group_name]) is TupleTransform:
            image_transform, *label_transforms = groups[group_name].transforms or [None]
            groups[group_name] = (None, *label_transforms)
            chain = chain if image_transform is None else [*chain, image_transform]
        elif groups[group_name] is not None and groups[group_name].flat_transforms(0):
            return None
    return chain


def _has_transforms(node: Any) -> bool:
    return isinstance(node, _FlatDataWithTransform)
