"""The strategy and plugin base classes, optimizers and metrics."""
