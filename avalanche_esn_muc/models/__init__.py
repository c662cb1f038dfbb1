"""The staged model base class, heads, backbones and readouts."""
