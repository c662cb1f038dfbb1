"""The training loop of all strategies: Avalanche's loop, adapted to models that add one head per stage."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import torch
from avalanche.benchmarks import DatasetExperience
from avalanche.benchmarks.scenarios.online import OnlineCLExperience
from avalanche.evaluation.metrics.topk_acc import TopkAccuracyPluginMetric
from avalanche.training.plugins import LwFPlugin, ReplayPlugin
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from avalanche_esn_muc.data.batches import BATCH_SIZE, ShardedBatchSampler, get_class_ids, select_batch_size
from avalanche_esn_muc.data.device_loader import (
    DeviceImageLoader,
    create_device_loader,
    read_device_images,
    split_indices,
)
from avalanche_esn_muc.data.samples import collate_unmixed, convert_to_class_ids, load_probe_batch, replace_collate
from avalanche_esn_muc.models.heads import Prediction, pad_logits
from avalanche_esn_muc.models.staged_model import StagedModel
from avalanche_esn_muc.training.criterion import install_criterion
from avalanche_esn_muc.training.loader_options import EVAL_OPTIONS, TRAIN_OPTIONS, WORKER_OPTIONS, check_loader_options
from avalanche_esn_muc.training.metrics import create_default_evaluator
from avalanche_esn_muc.training.optimizers import (
    Schedule,
    StageLRScheduler,
    create_sgd,
    pickle_by_name,
    reset_optimizer,
)
from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol
from avalanche_esn_muc.training.snapshot import Snapshot
from avalanche_esn_muc.training.stock_plugins import (
    OLD_SAMPLE_PLUGINS,
    REJECTED_BY_ALL,
    Rejections,
    adapt_plugins_to_new_head,
    check_plugins,
    has_external_plugin,
    hide_readout_from,
)
from avalanche_esn_muc.training.tasks import TaskIndex, get_task_labels
from avalanche_esn_muc.utils import distributed
from avalanche_esn_muc.utils.allocator import retain_freed_memory, trim_malloc
from avalanche_esn_muc.utils.avalanche_compat import ExtensibleTemplate, replace_dataset
from avalanche_esn_muc.utils.device import choose_device, copy_to_device
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from avalanche_esn_muc.utils.validation import check_at_least

type Criterion = Callable[[Tensor, Tensor], Tensor]


class _TransferredLabels(NamedTuple):
    """The labels of a batch before and after the transfer to the device."""

    host_tensor: Tensor
    device_tensor: Tensor
    version: int
    """The version counter of `device_tensor` after the transfer, which an in-place modification increments."""


# Registration spares the isinstance check of each step a lookup of every protocol member.
@StagedStrategyProtocol.register
class StagedStrategy(ExtensibleTemplate):
    """The base class of all strategies. It is a `SupervisedTemplate` that implements `StagedStrategyProtocol`.

    Args:
        model: An instance of the strategy's `MODEL` class.
        optimizer: Default: the paper's SGD. The paper's schedule scales its learning rates unless it has a scheduler.
        criterion: A loss over class ids. Default: cross-entropy. In training it covers the trainable heads' classes.
        train_mb_size: Default: 128, halved (down to 16) until a stage has `MIN_STEPS_PER_STAGE` steps.
        train_epochs: Default: the paper's number of epochs.
        eval_mb_size: Default: `train_mb_size` if that is given, otherwise 128.
        device: Default: CUDA or MPS if available, otherwise the CPU.
        evaluator: An `EvaluationPlugin`, or a function that creates one.
        seed: Determines, with the stage index, all randomness of a stage. Default: `torch.initial_seed()`.
        use_task_labels: Whether evaluation selects among the stages of each image's task only.
        **kwargs: The other arguments of `SupervisedTemplate`, with Avalanche's meanings and defaults.

    Attributes:
        mb_prediction: The `Prediction` for the current batch during evaluation, otherwise None.
        mb_features: The features of this rank's shard of that batch, otherwise None.
        stage_of_experience: The stage index of each trained experience, by experience index.
        task_index: The task labels of each stage, if `use_task_labels`.
        routes_by_task: Whether each training image goes to the head of its task, as replayed tasks share class ids.
    """

    MODEL: ClassVar[type[StagedModel[Any]]]
    MODEL_NAME: ClassVar[str]
    EPOCHS: ClassVar[int]
    LEARNING_RATE: ClassVar[float]
    SCHEDULE: ClassVar[Schedule]
    MIN_STEPS_PER_STAGE: ClassVar[int]
    FUSED_SGD: ClassVar[bool] = False
    SUPPORTS_SINGLE_CLASS: ClassVar[bool] = False
    """Whether a readout discriminates between stages, so that a stage of one class is useful."""

    model: StagedModel[Any]
    experience: Any
    adapted_dataset: Any
    optimizer: Optimizer
    train_mb_size: int
    dataloader: Any
    mbatch: Any
    mb_output: Any
    loss: Tensor

    def __init__(
        self,
        model: StagedModel[Any],
        optimizer: Optimizer | None = None,
        criterion: Criterion | None = None,
        *,
        train_mb_size: int | None = None,
        train_epochs: int | None = None,
        eval_mb_size: int | None = None,
        device: str | torch.device | None = None,
        evaluator: Any = create_default_evaluator,
        seed: int | None = None,
        use_task_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, self.MODEL):
            raise TypeError(f"{type(self).__name__}'s model must be {self.MODEL_NAME}, got {type(model).__name__}")
        check_at_least(1, train_mb_size=train_mb_size, train_epochs=train_epochs, eval_mb_size=eval_mb_size)
        super().__init__(
            model=model,
            optimizer=optimizer or create_sgd([], self.LEARNING_RATE, fused=self.FUSED_SGD),
            criterion=nn.CrossEntropyLoss() if criterion is None else criterion,
            train_mb_size=train_mb_size or BATCH_SIZE,
            train_epochs=train_epochs or self.EPOCHS,
            eval_mb_size=eval_mb_size,
            device=distributed.init_distributed(choose_device(device)),
            evaluator=evaluator,
            **kwargs,
        )
        self._check_plugins()
        self.use_task_labels, self.routes_by_task = use_task_labels, False
        self.task_index = TaskIndex()
        self._has_external_plugin = self._is_train_running = False
        self.seed = distributed.broadcast_object(torch.initial_seed() if seed is None else seed)
        self.mb_prediction: Prediction | None = None
        self.mb_features: Tensor | None = None
        self.stage_of_experience: dict[int, int] = {}
        self._automatic_mb_size = None if train_mb_size else BATCH_SIZE
        self._stage_index = 0
        self._start_epoch_index = 0
        self._output_size = 0
        self._stage_start_snapshot: Snapshot | None = None
        self._labels: _TransferredLabels | None = None
        model.to(self.device)
        distributed.broadcast_tensors(model.state_dict().values())
        if not distributed.is_main():
            self.evaluator.loggers = []

    def __getstate__(self) -> dict[str, Any]:
        pickle_by_name(self.optimizer)
        return dict(vars(self))

    def get_rejected_plugins(self) -> Rejections:
        """Return the stock plugins that contradict the method, with the reasons."""
        return REJECTED_BY_ALL

    def get_task_unaware_plugins(self) -> tuple[type, ...]:
        """Return the plugins that compute outputs of earlier tasks without passing task labels to the model."""
        return (*OLD_SAMPLE_PLUGINS, LwFPlugin)

    def _check_plugins(self) -> None:
        check_plugins(type(self).__name__, self.plugins, self.get_rejected_plugins())

    # Checkpointing

    def get_plugin_states(self) -> dict[str, dict[str, Tensor]]:
        """Return the non-empty `state_dict()` of each plugin, keyed by its `state_name`."""
        return {name: state for name, plugin in self._get_stateful_plugins().items() if (state := plugin.state_dict())}

    def load_plugin_states(self, states: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Load a result of `get_plugin_states()`. A state that belongs to none of the plugins is ignored."""
        for name, plugin in self._get_stateful_plugins().items():
            if name in states:
                plugin.load_state_dict(states[name])

    def _get_stateful_plugins(self) -> dict[str, Plugin]:
        plugins: dict[str, Plugin] = {}
        for plugin in self.plugins:
            if isinstance(plugin, Plugin) and plugin.state_name is not None:
                if plugin.state_name in plugins:
                    raise ValueError(f"state_name must be unique among the plugins, got {plugin.state_name!r} twice")
                plugins[plugin.state_name] = plugin
        return plugins

    def restore_experience(self, experience: DatasetExperience, stage_index: int) -> None:
        """Notify the strategy and its plugins that the loaded model learned `experience` as stage `stage_index`."""
        self.stage_of_experience[experience.logging().current_experience] = stage_index
        if self.use_task_labels:
            self.task_index.labels_of_stage[stage_index] = get_task_labels(experience)
        for plugin in self.plugins:
            if isinstance(plugin, Plugin):
                plugin.restore_experience(self, experience, stage_index)

    def resume_from_epoch(self, epoch_index: int) -> None:
        """Start the current stage at `epoch_index`, and set the clock to it. Call this in `before_training_exp`."""
        self._start_epoch_index = self.clock.train_exp_epochs = epoch_index

    # Forward pass and loss

    def transfer_minibatch(self) -> None:
        if isinstance(self.mbatch, tuple):
            self.mbatch = list(self.mbatch)
        host_labels = self.mbatch[1]
        for index in self.get_materialized_indices():
            self.mbatch[index] = copy_to_device(self.mbatch[index], self.device)
        self._labels = _TransferredLabels(host_labels, self.mb_y, self.mb_y._version)

    def get_materialized_indices(self) -> range:
        """Return the indices of the items of `mbatch` that are in memory, as opposed to loaded on first access."""
        return range(len(self.mbatch))

    def get_batch_class_ids(self) -> set[int]:
        """Return the class ids in `mb_y`, without synchronizing the device unless a plugin has modified `mb_y`."""
        labels = self.mb_y
        if self._labels and labels is self._labels.device_tensor and labels._version == self._labels.version:
            labels = self._labels.host_tensor
        return set(convert_to_class_ids(labels).tolist())

    def encode_minibatch(self, rows: slice) -> Tensor:
        """Return `model.forward_features` of `mb_x[rows]`."""
        return self.model.forward_features(self.mb_x[rows])

    def compute_training_logits(self) -> Tensor:
        """Return `model.compute_training_logits` of the batch."""
        return self.model.compute_training_logits(self.encode_minibatch(slice(None)))

    def forward(self) -> Tensor:
        """Return the logits (training) or scores (evaluation) of the batch, with one column per class id."""
        if not self.is_training:
            self.mb_prediction = self._predict_minibatch()
            output = self.mb_prediction.scores
        elif self.routes_by_task:
            output = self.model.compute_task_logits(self.encode_minibatch(slice(None)), self._compute_stage_mask())
        elif self._has_external_plugin:
            output = self.model.compute_learned_logits(self.encode_minibatch(slice(None)))
        else:
            # Nothing reads the logits of the frozen heads, so their cost is saved.
            output = self.compute_training_logits()
        return pad_logits(output, self._output_size)

    def _predict_minibatch(self) -> Prediction:
        # Each rank scores its shard and gathers the whole batch, so that every metric is correct on every rank.
        shard = distributed.get_shard_indices(len(self.mb_y))
        rows = slice(shard.start, max(shard.stop, shard.start + 1))
        stage_mask = self._compute_stage_mask()[rows] if self.use_task_labels else None
        features = self.encode_minibatch(rows)
        self.mb_features, prediction = features[: len(shard)], self.model.forward_head(features, stage_mask)
        return Prediction(*(distributed.all_gather_tensor(field[: len(shard)]) for field in prediction))

    def _compute_stage_mask(self) -> Tensor:
        return self.task_index.compute_stage_mask(self.mb_task_id, len(self.model.heads))

    def criterion(self) -> Tensor:
        """Compute the loss over the trainable heads' classes in training, and over the learned ones in evaluation."""
        criterion = install_criterion(self)
        heads = self.model.trainable_heads if self.is_training else self.model.stages
        if self.use_task_labels and not self.is_training:
            heads = list(compress(heads, self._compute_stage_mask().any(dim=0).tolist()))
        class_ids = {class_id for head in heads for class_id in head.class_ids}
        other_ids = criterion.remove_ignored(self.get_batch_class_ids()) - class_ids
        if other_ids and self.is_training:
            raise ValueError(f"a training batch contains the classes {sorted(other_ids)}, which no trainable head has")
        return criterion.compute_loss(self.get_criterion_input(), self.mb_y, class_ids | other_ids)

    def get_criterion_input(self) -> Tensor:
        """Return the logits or scores of the batch that the criterion receives."""
        output: Tensor = self.mb_output
        return output

    # Training

    def train(self, experiences: Any, eval_streams: Sequence[Any] | None = None, **kwargs: Any) -> dict[str, Any]:
        """Train one stage per experience. An interrupted stage restarts if its experience is passed again.

        Args:
            experiences: An experience, or an iterable of experiences.
            eval_streams: The streams for periodic evaluation.
            **kwargs: The loader options in `TRAIN_OPTIONS`, and arguments for plugins. The plugins receive both.

        Returns:
            The latest value of each metric, by name.
        """
        check_loader_options(kwargs, TRAIN_OPTIONS)
        self._check_plugins()
        if eval_streams is None and self.eval_every < 0:
            eval_streams = []
        elif isinstance(experiences, Iterator):
            # Avalanche would exhaust the iterator while listing the evaluation streams.
            experiences = list(experiences)
        self._is_train_running = True
        try:
            with retain_freed_memory():
                metrics: dict[str, Any] = super().train(experiences, eval_streams, **kwargs)
        finally:
            self._is_train_running = False
        return metrics

    def start_stage(self, **kwargs: Any) -> None:
        if isinstance(self.experience, OnlineCLExperience):
            raise ValueError(
                "online streams are not supported: each sub-experience would become a stage with a separate head, "
                "and these methods require all images of a stage at once"
            )
        if kwargs.get("collate_fn") is not None:
            # The plugins' passes over the experience must see the same images and labels as the epochs.
            dataset = replace_collate(self.experience.dataset, kwargs["collate_fn"])
            self.experience = replace_dataset(self.experience, dataset)
        experience_index = self.experience.logging().current_experience
        if self._stage_start_snapshot and self.stage_of_experience.get(experience_index) == self._stage_index:
            self._stage_start_snapshot.restore(self.model)
        if self.use_task_labels:
            self._register_task()
        self.prepare_model()
        self._stage_index = self.stage_of_experience[experience_index] = len(self.model.heads)
        self._stage_start_snapshot = Snapshot(self.model)
        self.resume_from_epoch(0)
        # Early stopping must not compare with the metrics of the previous stage.
        self._pop_eval_metrics()
        with fork_seeded_rng(self.seed, self._stage_index, "start"):
            super().start_stage(**kwargs)
            dataset, loader = self._dataset_and_loader
            # Avalanche ignores a dataset that a plugin assigns in before_training_exp.
            if self.adapted_dataset is not dataset and self.dataloader is loader:
                self.make_train_dataloader(**kwargs)
        del self._dataset_and_loader

    def prepare_model(self) -> None:
        """Complete the structure of the model from `experience`, before any plugin or snapshot lists its parameters."""

    def _register_task(self) -> None:
        self.task_index.labels_of_stage[len(self.model.heads)] = get_task_labels(self.experience)
        head_classes = [*(head.class_ids for head in self.model.stages), get_class_ids(self.experience.dataset)]
        is_ambiguous = bool(self.task_index.find_reusing_stages(head_classes))
        if is_ambiguous:
            reason = "it calls the model without task labels, but use_task_labels=True and the tasks share class ids"
            check_plugins(type(self).__name__, self.plugins, {self.get_task_unaware_plugins(): reason})
        self.routes_by_task = is_ambiguous and any(isinstance(plugin, ReplayPlugin) for plugin in self.plugins)

    def make_train_dataloader(self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any) -> None:
        load_probe_batch(self.adapted_dataset)
        class_ids = get_class_ids(self.adapted_dataset)
        if len(class_ids) == 1 and not self.SUPPORTS_SINGLE_CLASS:
            warnings.warn(
                f"stage {self._stage_index} contains only class {class_ids[0]}. A head is trained to discriminate "
                "between its classes, so each stage should have at least two.",
                stacklevel=1,
            )
        self._set_output_size(class_ids)
        image_count = len(self.adapted_dataset)
        if self.train_mb_size == self._automatic_mb_size:
            self.train_mb_size = select_batch_size(image_count, self.train_epochs, self.MIN_STEPS_PER_STAGE)
            self._automatic_mb_size = self.train_mb_size
        sampler = ShardedBatchSampler(image_count, self.train_mb_size, shuffle=shuffle, drop_last=drop_last)
        self.dataloader = self.create_train_loader(sampler, **kwargs)
        self._dataset_and_loader = self.adapted_dataset, self.dataloader

    def create_train_loader(self, sampler: ShardedBatchSampler, **kwargs: Any) -> Iterable[Any]:
        """Create the loader of the batches of `adapted_dataset` that `sampler` yields."""
        device_loader = create_device_loader(self.adapted_dataset, sampler, self.device, kwargs.get("num_workers", 0))
        return device_loader or self._create_data_loader(kwargs, self.adapted_dataset.collate_fn, batch_sampler=sampler)

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        # A separate seed makes the initialization of the head independent of the data loader.
        with fork_seeded_rng(self.seed, self._stage_index, "head"):
            self.model = self.model_adaptation()
        self.make_optimizer()
        install_criterion(self)

    def model_adaptation(self, model: nn.Module | None = None) -> Any:
        # Evaluation leaves the model unchanged, because `forward` pads the scores itself.
        return super().model_adaptation(model) if self.is_training else self.model.to(self.device)

    def make_optimizer(self, **kwargs: Any) -> None:
        reset_optimizer(self.optimizer, self.model, self.model.heads)

    def train_stage(self, **kwargs: Any) -> None:
        adapt_plugins_to_new_head(self.plugins, self.model)
        self._has_external_plugin = has_external_plugin(self.plugins)
        self._lr_scheduler = StageLRScheduler(self.optimizer, type(self).SCHEDULE, self.plugins)
        # The clock is the last plugin, and has reset its counter in before_training_exp.
        self.clock.train_exp_epochs = self._start_epoch_index
        try:
            for epoch_index in range(self._start_epoch_index, self.train_epochs):
                with fork_seeded_rng(self.seed, self._stage_index, epoch_index, distributed.get_rank()):
                    if not self.run_epoch(**kwargs):
                        break
        except BaseException:
            self._lr_scheduler.restore()
            raise

    def training_epoch(self, **kwargs: Any) -> None:
        epoch_start_snapshot = Snapshot(self.model)
        self._epoch_loss_sum = torch.zeros(1, device=self.device)
        super().training_epoch(**kwargs)
        distributed.sync_batch_norm_stats(self.model)
        values = [self._epoch_loss_sum, *self.model.get_mutable_state().values()]
        if not torch.stack([value.isfinite().all() for value in values]).all():
            epoch_start_snapshot.restore(self.model)
            raise FloatingPointError(
                f"the loss or a weight is not finite in epoch {self.clock.train_exp_epochs} of stage "
                f"{self._stage_index}. The model was restored to the start of that epoch. "
                "Check the images for NaN, or lower the learning rate."
            )

    def start_iteration(self, **kwargs: Any) -> None:
        completed_epochs = self.clock.train_exp_epochs + self.clock.train_epoch_iterations / len(self.dataloader)
        self._lr_scheduler.update(completed_epochs / self.train_epochs)
        super().start_iteration(**kwargs)
        if not self.model.training:
            # RWalkPlugin and LFLPlugin leave the model in eval mode, in which BatchNorm collects no statistics.
            self.model.train()

    def backward(self) -> None:
        super().backward()
        if distributed.get_world_size() > 1:
            self.loss = self.loss.detach()
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            distributed.all_reduce_mean([self.loss, *gradients])
        self._epoch_loss_sum += self.loss.detach()

    def finish_iteration(self, **kwargs: Any) -> None:
        if distributed.get_world_size() == 1:
            super().finish_iteration(**kwargs)
            return
        local_batch = self.mbatch, self.mb_output
        labels = [distributed.all_gather_tensor(self.mbatch[index]) for index in range(1, len(self.mbatch))]
        global_batch = [None, *labels], distributed.all_gather_tensor(self.mb_output)
        for plugin in self.plugins:
            # Metrics get the labels and outputs of all ranks. Other plugins get those that match the local images.
            self.mbatch, self.mb_output = global_batch if plugin is self.evaluator else local_batch
            self.trigger_plugin(plugin, "after_training_iteration", **kwargs)

    def finish_stage(self, **kwargs: Any) -> None:
        # after_training_exp modifies the model, so a periodic evaluation after the last epoch must be repeated.
        for plugin in self.plugins:
            if isinstance(plugin, PeriodicEval):
                plugin.do_final = plugin.eval_every >= 0
        self.optimizer.zero_grad()
        try:
            with fork_seeded_rng(self.seed, self._stage_index, "end"):
                for plugin in self.plugins:
                    with hide_readout_from(plugin, self.model):
                        self.trigger_plugin(plugin, "after_training_exp", **kwargs)
        finally:
            self._lr_scheduler.restore()
        # A plugin may have left the model in eval mode, in which the next stage would add no head.
        self.model.train()
        self._stage_start_snapshot = self._labels = None
        # Each stage leaves freed blocks that glibc does not reuse, and they would accumulate.
        trim_malloc()

    # Evaluation

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate the model.

        Args:
            exp_list: An experience, or an iterable of experiences.
            **kwargs: The loader options in `EVAL_OPTIONS`, and arguments for plugins. The plugins receive both.

        Returns:
            The latest value of each metric, by name, without the evaluation metrics of earlier calls.
        """
        # Periodic evaluation receives the arguments of `train`.
        if not self._is_train_running:
            check_loader_options(kwargs, EVAL_OPTIONS)
        experiences = list(exp_list) if isinstance(exp_list, Iterable) else [exp_list]
        for experience in experiences if self.use_task_labels else ():
            get_task_labels(experience)
        if self.is_training and self.mbatch is not None:
            distributed.sync_batch_norm_stats(self.model)
        iteration_state = self.mbatch, self.mb_output, self.loss, self._output_size, self._labels
        datasets = [
            replace_collate(each.dataset, kwargs.get("collate_fn")) for each in experiences if len(each.dataset)
        ]
        self._set_output_size([class_id for dataset in datasets for class_id in get_class_ids(dataset)])
        earlier_metrics = self._pop_eval_metrics()
        with fork_seeded_rng(self.seed, "eval"):
            metrics: dict[str, Any] = super().eval(experiences, **kwargs)
        self.evaluator.last_metric_results = earlier_metrics | metrics
        self.mbatch, self.mb_output, self.loss, self._output_size, self._labels = iteration_state
        self.mb_prediction = self.mb_features = None
        return metrics

    def make_eval_dataloader(self, shuffle: bool = False, **kwargs: Any) -> None:
        dataset = self.adapted_dataset = replace_collate(self.adapted_dataset, kwargs.get("collate_fn"))
        indices = range(len(dataset))
        if indices:
            load_probe_batch(dataset)
        if not shuffle and (images := read_device_images(dataset, indices, self.device, kwargs.get("num_workers", 0))):
            self.dataloader = DeviceImageLoader(images, split_indices(indices, self.eval_mb_size))
        else:
            collate_fn = partial(collate_unmixed, dataset.collate_fn)
            self.dataloader = self._create_data_loader(
                kwargs, collate_fn, batch_size=self.eval_mb_size, shuffle=shuffle
            )

    def _pop_eval_metrics(self) -> dict[str, Any]:
        metrics = self.evaluator.last_metric_results
        return {name: metrics.pop(name) for name in list(metrics) if "/eval_phase/" in name}

    def _set_output_size(self, class_ids: Sequence[int]) -> None:
        """Give `mb_output` enough columns for `class_ids` and for every top-k metric."""
        top_ks = [metric.top_k for metric in self.evaluator.metrics if isinstance(metric, TopkAccuracyPluginMetric)]
        self._output_size = max([1, *top_ks, *(class_id + 1 for class_id in class_ids)])

    def _create_data_loader(
        self, user_options: dict[str, Any], collate_fn: Any, **batch_options: Any
    ) -> DataLoader[Any]:
        options = {name: user_options[name] for name in WORKER_OPTIONS if name in user_options}
        options = self.resolve_loader_options(**options) | batch_options
        return DataLoader(self.adapted_dataset, collate_fn=collate_fn, **options)
