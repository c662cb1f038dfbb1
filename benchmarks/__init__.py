"""Speed and memory measurements. `python -m benchmarks.speed` runs them all."""
