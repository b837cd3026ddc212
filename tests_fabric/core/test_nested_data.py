"""Walking and packing nested data costs little, and keeps nothing alive."""

import cProfile
import gc
import weakref

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric._core.tensors.packing import pack, unpack


def test_packed_tensors_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        data = {"values": [torch.ones(2)]}
        skeleton, tensors = pack(data)
        unpacked = unpack(skeleton, tensors)
        assert unpacked["values"][0] is tensors[0]
        references = [weakref.ref(data["values"][0]), weakref.ref(tensors[0])]
        del data, tensors, unpacked
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


class Echo(nn.Linear):
    def forward(self, ids, mixed):
        return ids, mixed[-1].dtype


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.float32)])
def test_a_list_of_numbers_is_not_visited_item_by_item(precision, dtype):
    fabric = Fabric(accelerator="cpu", precision=precision)
    model = fabric.setup(Echo(1, 1))

    def calls(length):
        ids, mixed = [list(range(length))], [1, "text", torch.ones(1)]
        with cProfile.Profile() as profile:
            result, moved = model(ids, mixed), fabric.to_device(ids)
        assert result[0] is ids and result[1] == dtype
        assert moved == ids and moved[0] is not ids[0]
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(10_000) < calls(10) + 1000
