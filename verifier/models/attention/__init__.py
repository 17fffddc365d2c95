"""Attention over a prefix tree: the reference, and the kernels that are held to it."""
