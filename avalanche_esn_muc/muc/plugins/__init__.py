"""The plugins of MUCLwF, MUCMAS and MUCPlus."""
