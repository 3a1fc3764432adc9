"""Triton kernels, each with the function that launches it.

A model's sizes are compile-time constants, and what changes from step to step is in device memory, in the
grid, or marked with `jit_varying`. So each kernel is compiled once, at start, and never while serving.
"""
