import ctypes
import os
import subprocess
import sys

import pytest
import torch

from tests import makers

TRAIN_ON_MANY_SHAPES = """
import ctypes, sys
from verifier import Trainer

class Heap(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap
trainer = Trainer.from_pretrained(sys.argv[1], precision="bf16")
for lengths in (range(100, 120), range(120, 150)):
    before = heap().in_use
    for length in lengths:
        trainer.step([[5, 6]], [[7] * length], [1])
print((heap().in_use - before) / 2**20)
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="oneDNN runs bf16 only on CPUs that have it")
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it reads glibc's heap")
def test_new_shapes_in_bf16_take_no_more_memory(tmp_path):
    model = makers.save_lm(tmp_path, hidden_size=256, intermediate_size=512)

    def growth(**caches):
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
        environment |= caches | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-c", TRAIN_ON_MANY_SHAPES, model]
        return float(subprocess.check_output(command, env=environment).split()[-1])

    assert growth() < growth(LRU_CACHE_CAPACITY="1024", ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024") / 10
