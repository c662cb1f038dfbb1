"""The plugins of ESN and ESNPlus."""
