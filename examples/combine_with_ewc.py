"""Add Avalanche's `EWCPlugin` to `MUCLwF`, and measure how far the features' weights move after the first task."""

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import SimpleMLP
from avalanche.training.plugins import EWCPlugin
from digits import load_digit_datasets

from avalanche_esn_muc import MUCLwF

benchmark = nc_benchmark(*load_digit_datasets(), n_experiences=2, task_labels=False, seed=0)
# The side classifiers learn to disagree on out-of-distribution inputs, here uniform noise.
ood_data = torch.rand(200, 64, generator=torch.Generator().manual_seed(0))
for name, plugins in (("MUCLwF", []), ("MUCLwF with EWC", [EWCPlugin(ewc_lambda=1000)])):
    torch.manual_seed(0)
    model = SimpleMLP(num_classes=10, input_size=64, hidden_size=128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    strategy = MUCLwF(
        model, optimizer, ood_data=ood_data, plugins=plugins, train_epochs=3, side_epochs=5, evaluator=None
    )
    strategy.train(benchmark.train_stream[0])
    first_weight = model.features[0].weight.detach().clone()
    strategy.train(benchmark.train_stream[1])
    print(f"{name}: {torch.dist(model.features[0].weight.detach(), first_weight):.3f}")
