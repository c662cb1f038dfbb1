"""MUC: side classifiers that strengthen LwF and MAS."""
