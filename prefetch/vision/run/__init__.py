"""Computes a plan's pixels: with kernels where they are ready, else with the library's own call."""
