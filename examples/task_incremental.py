"""Evaluate `MUCLwF` without task labels (class-incremental), then with them (task-incremental)."""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training.plugins import EvaluationPlugin
from digits import load_digit_datasets

from avalanche_esn_muc import MUCLwF, MUCModel, incremental_metrics

benchmark = nc_benchmark(*load_digit_datasets(), n_experiences=5, task_labels=True, seed=0)
for use_task_labels in (False, True):
    torch.manual_seed(0)
    model = MUCModel(SimpleMLP(num_classes=10, input_size=64, hidden_size=128), side_classifiers=0)
    evaluator = EvaluationPlugin(incremental_metrics(), loggers=[])
    strategy = MUCLwF(model, use_task_labels=use_task_labels, train_epochs=3, evaluator=evaluator)
    strategy.train(benchmark.train_stream)
    accuracy = strategy.eval(benchmark.test_stream)["Final_Accuracy/eval_phase/test_stream"]
    print(f"use_task_labels={use_task_labels}: {accuracy:.3f}")
