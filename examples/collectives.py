"""Collectives alone, with no model: ranks share a search for primes.

Run it as `fabric run --devices 3 --accelerator cpu examples/collectives.py`.
"""

import math

import torch

from fabric import Fabric


def is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def main(fabric: Fabric) -> None:
    # Any picklable object can be broadcast.
    numbers = fabric.broadcast(range(2, 10_000) if fabric.is_global_zero else None)
    size = math.ceil(len(numbers) / fabric.world_size)
    mine = [number for number in numbers[fabric.global_rank * size :][:size] if is_prime(number)]

    totals = fabric.all_reduce({"count": len(mine), "sum": sum(mine)}, reduce_op="sum")
    fabric.print(f"{totals['count']} primes below {numbers.stop}, whose sum is {totals['sum']}")

    # gather joins parts of unequal length, in rank order.
    primes = fabric.gather(torch.tensor(mine))
    fabric.print(f"the widest gap is {primes.diff().max()}, after {primes[primes.diff().argmax()]}")
    fabric.print(f"found by each rank: {fabric.gather([len(mine)])}")


if __name__ == "__main__":
    Fabric().launch(main)
