"""Training runs: their config, the runner, run directories and reports."""
