"""Distributed communication, devices, random number generators, files, hashing and Avalanche compatibility."""
