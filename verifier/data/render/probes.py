"""Strings that tokenizers with one vocabulary but other splitting rules disagree on."""

PROBES = (".\n\nSo", "Wait,  x^2 = 12345.\n", " naïve 数学 \\boxed{7}", "<think>\nI'm\t</think>")
