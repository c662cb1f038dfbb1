"""Saving and loading models, and their file formats."""
