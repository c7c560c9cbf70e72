"""Compiles kernels for the CPU, and loads them.

Kernels are written for Numba, but the training process never imports it. A process of its own
compiles a module when one of its kernels is first asked for, and leaves machine code in a cache
folder. Every other process loads that in milliseconds.

`loops.py` explains how to write a kernel, and `registry.py` is where to ask for one.
"""
