"""The time of `all_reduce` and `gather`, and how the former grows with the number of ranks."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.timing import ACCELERATE, OURS, PEERS, RAW, Row, interleave, on_ranks, peer
from fabric import Fabric


def raw(data: Any) -> None:
    tensors = data.values() if isinstance(data, dict) else [data]
    for tensor in tensors:
        dist.all_reduce(tensor)


def all_reduce(fabric: Fabric, peers: list[str]) -> list[Row]:
    calls = {RAW: raw, OURS: partial(fabric.all_reduce, reduce_op="sum")}
    for name in peers:
        other = peer(name, fabric.world_size)
        if name == ACCELERATE:
            calls[name] = partial(other.reduce, reduction="sum")
        else:
            calls[name] = partial(other.all_reduce, reduce_op="sum")
    cases = [
        ("a dict of 20 scalars", "20 gloo calls", {f"metric {n}": torch.zeros(()) for n in range(20)}, 10),
        ("1 MB", "gloo", torch.zeros(2**18), 10),
        ("32 MB", "gloo", torch.zeros(2**23), 1),
    ]
    found = []
    for what, baseline, data, repeats in cases:
        contenders = {name: partial(call, data) for name, call in calls.items()}
        seconds, ratios = interleave(contenders, 60 // fabric.world_size, repeats, between=fabric.barrier)
        if fabric.world_size == 2:
            found.append(Row(f"all_reduce of {what}", baseline, seconds, ratios))
        else:
            found.append(Row(f"all_reduce of {what}, {fabric.world_size} ranks", baseline, seconds, ratios))
    return found


def gather_objects(records: list[Any]) -> list[Any]:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, records)
    return [record for part in parts for record in part]


def gather(fabric: Fabric) -> Row:
    """Lightning Fabric has no call that gathers objects."""
    records = [{"id": number, "answer": f"answer {number}", "score": number / 7} for number in range(10_000)]
    calls = {RAW: gather_objects, OURS: fabric.gather}
    if ACCELERATE in PEERS:
        calls[ACCELERATE] = partial(peer(ACCELERATE).gather_for_metrics, use_gather_object=True)
    contenders = {name: partial(call, records) for name, call in calls.items()}
    timings = interleave(contenders, 20, between=fabric.barrier)
    return Row("gather of 10,000 records from each rank", "`all_gather_object`", *timings)


def on_two_ranks(fabric: Fabric) -> list[Row]:
    return [*all_reduce(fabric, PEERS), gather(fabric)]


def rows() -> list[Row]:
    return on_ranks(2, on_two_ranks)


def growth() -> list[Row]:
    return [row for ranks in (4, 8) for row in on_ranks(ranks, all_reduce, [])]


if __name__ == "__main__":
    print(*rows(), *growth(), sep="\n")
