"""Under XLA all ranks get batches of one shape, and repeats count for nothing."""

from tests_fabric.data.test_uneven_steps import assert_same, data, loader_of, models, train
from tests_fabric.helpers.harness import XLA, on_ranks


@on_ranks(XLA[1:])
def test_the_last_batch_is_all_real_or_all_repeats_on_each_rank(fabric):
    ours, plain = models(fabric)
    for count, last in [(14, [6]), (13, [4, 1])]:
        loader = loader_of(fabric, count, 2)
        train(*ours, loader, fabric.backward)
        train(*plain, data(count).split([8, *last]))
        assert len(loader) == 1 + len(last)
    assert_same(fabric, ours, plain)
