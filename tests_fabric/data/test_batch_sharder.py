"""Seeded properties of cutting an order into the ranks' batches, with no processes."""

import random

import pytest

from fabric._data.indexed.custom_batches import CustomBatchSharder
from fabric._data.indexed.last_batch import sharder_class
from tests_fabric.helpers.loading import flat, joined

CUTS = {
    "training": ({}, False),
    "evaluation": ({}, True),
    "equal shapes": ({"equal_shapes": True}, False),
    "exact": ({"exact": True}, False),
    "padded": ({"exact": False}, False),
}


def sharders(ranks, cut, strided=False):
    options, _ = CUTS[cut]
    kind = sharder_class(options.get("exact"), "equal_shapes" in options)
    return [kind(rank, ranks, options.get("exact"), strided) for rank in range(ranks)]


def deal_samples(order, ranks, size, drop_last, cut, position=0, strided=False):
    deals, (_, is_evaluation) = sharders(ranks, cut, strided), CUTS[cut]
    arguments = (order[:ranks], position, size, drop_last, lambda: is_evaluation)
    return checked([list(deal.samples(iter(order), *arguments)) for deal in deals], cut)


def deal_batches(order, ranks, cut, position=0):
    options, is_evaluation = CUTS[cut]
    deals = [CustomBatchSharder(rank, ranks, **options) for rank in range(ranks)]
    arguments = (order[:ranks], position, lambda: is_evaluation)
    return checked([list(deal.batches(iter(order), *arguments)) for deal in deals], cut)


def checked(hands, cut):
    """The hands with the padding in place of each step's description, which must give all ranks' true sizes."""
    padded = [[(batch, position, step.padding if step else 0) for batch, position, step in own] for own in hands]
    for number in range(0 if cut == "padded" else len(hands[0])):
        sizes = tuple(len(own[number][0]) - own[number][2] if number < len(own) else 0 for own in padded)
        steps = [own[number][2] for own in hands if number < len(own)]
        expected = None if len(set(sizes)) == 1 else (sizes, 0 in sizes and cut != "exact")
        assert {step and (step.sizes, step.has_repeats) for step in steps} == {expected}
    return padded


def real(hands):
    """The global batches, less their repeats."""
    return joined([[batch[: len(batch) - padding] for batch, _, padding in own] for own in hands])


def cases(seed):
    draw = random.Random(seed)
    for _ in range(600):
        count = draw.randint(0, draw.choice([8, 70]))
        yield draw, draw.sample(range(count), count), draw.randint(1, 5), draw.randint(1, 6)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_sample_once_and_equal_steps_where_promised(drop_last, cut):
    for draw, order, ranks, size in cases(0):
        strided, count, full = draw.random() < 0.3, len(order), ranks * size
        hands = deal_samples(order, ranks, size, drop_last, cut, strided=strided)
        kept = order[: count - count % full] if drop_last else order
        assert sorted(flat(real(hands))) == sorted(kept) if strided else flat(real(hands)) == kept
        steps = [len(own) for own in hands]
        deals = sharders(ranks, cut)
        assert steps == [deal.sample_steps(count, size, drop_last) for deal in deals]
        assert steps[0] - -(-len(kept) // full) in ((0, 1) if cut == "equal shapes" else (0,))
        assert all(0 < len(batch) <= size for batch, _, _ in flat(hands))
        repeats, has_enough = sum(padding for _, _, padding in flat(hands)), len(kept) >= steps[0] * ranks
        if cut != "exact" or has_enough:
            assert len(set(steps)) == 1
        if cut == "padded":
            assert repeats == -len(kept) % ranks
        elif cut == "exact" or (cut == "evaluation" and has_enough) or (cut == "training" and count % full >= ranks):
            assert repeats == 0
        if cut in ("padded", "equal shapes"):
            assert len({tuple(len(batch) for batch, _, _ in own) for own in hands}) == 1
        if cut != "padded":
            assert all(padding in (0, len(batch)) for batch, _, padding in flat(hands))
        if cut in ("padded", "training") and not strided:
            assert real(hands) == real(deal_samples(order, 1, full, drop_last, cut))


@pytest.mark.parametrize("cut", CUTS)
def test_going_on_from_any_step(cut):
    for draw, order, ranks, size in cases(1):
        drop_last = draw.random() < 0.3
        hands = deal_samples(order, ranks, size, drop_last, cut)
        if hands[0]:
            stop = draw.randint(1, len(hands[0]))
            position = hands[0][stop - 1][1]
            assert deal_samples(order, ranks, size, drop_last, cut, position) == [own[stop:] for own in hands]
            others = deal_samples(
                order, draw.randint(1, 5), draw.randint(1, 6), False, draw.choice(list(CUTS)), position
            )
            assert flat(real(hands)[:stop] + real(others)) == order


@pytest.mark.parametrize("cut", CUTS)
def test_a_batch_samplers_batches(cut):
    for draw, samples, ranks, size in cases(2):
        order, left = [], samples[:]
        while left:
            order.append([left.pop(0) for _ in range(min(len(left), draw.randint(1, 2 * size)))])
        hands = deal_batches(order, ranks, cut)
        assert flat(real(hands)) == samples
        assert all(batch for batch, _, _ in flat(hands))
        if cut in ("padded", "equal shapes"):
            assert [[batch for batch, _, pad in own if not pad] for own in hands] == [
                order[rank::ranks] for rank in range(ranks)
            ]
        if cut != "exact" or sum(map(len, order[-(len(order) % ranks + ranks) :])) >= 2 * ranks:
            assert {len(own) for own in hands} == {-(-len(order) // ranks)}
        if cut == "training":
            assert real(hands) == [flat(order[start : start + ranks]) for start in range(0, len(order), ranks)]
        if order:
            stop = draw.randint(1, len(hands[0]))
            position = hands[0][stop - 1][1]
            assert deal_batches(order, ranks, cut, position) == [own[stop:] for own in hands]
            others = deal_batches(order, draw.randint(1, 5), draw.choice(list(CUTS)), position)
            assert flat(real(hands)[:stop] + real(others)) == samples
