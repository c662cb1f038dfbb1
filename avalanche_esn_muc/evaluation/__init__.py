"""Inference and evaluation of saved models."""
