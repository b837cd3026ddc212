"""Setting up a loader: choosing its source and its seed, and checking that the ranks' shards fit together."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric._data.indexed.dataset_check import check_same_data
from fabric._data.indexed.source import IndexedSource, has_plain_sampler
from fabric._data.loader import FabricLoader
from fabric._data.numbering import LoaderNumber, LoaderNumbering
from fabric._data.reading.nested import nested_objects
from fabric._data.reading.source import Source
from fabric._data.training import Engine, Training
from fabric._data.uneven_steps import BatchWeights
from fabric.errors import ConfigError
from fabric.strategies import Strategy


def check_loader(loader: Any) -> None:
    """Raise unless this can be set up."""
    if isinstance(loader, FabricLoader):
        raise ConfigError(
            "This loader has been set up already. Set it up once, and keep using what that call returned."
        )
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"Expected a torch DataLoader, but got a {type(loader).__name__}. Wrap the data set in one.")


class LoaderSetup:
    """Sets up the loaders of one Fabric, and numbers them so that each gets an order of its own."""

    def __init__(self, strategy: Strategy, engine: Engine) -> None:
        self._strategy = strategy
        self._training = Training(engine)
        self._weights: BatchWeights | None = None
        if strategy.data_world_size > 1:
            self._weights = BatchWeights(self._training, strategy.comm, strategy.data_rank, strategy.shards_model)
        self._numbering = LoaderNumbering()

    def state_dict(self) -> dict[str, Any]:
        """Plain values with which a resumed run numbers its loaders as this one would. They may differ by rank."""
        return self._numbering.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Number the loaders that are set up from now on as the saved run would have."""
        from fabric._data.restore import restore_numbering

        restore_numbering(state, self._numbering)
        self._training.was_resumed = True

    def set_up(
        self, loader: DataLoader[Any], *, split: bool, move: bool, exact: bool | None, split_stream: bool
    ) -> FabricLoader:
        """See `Fabric.setup_dataloaders`. `split` is its `use_distributed_sampler`, and `move` its `move_to_device`."""
        strategy = self._strategy
        number = self._numbering.take(loader)
        is_stream = isinstance(loader.dataset, IterableDataset)
        shard = split_stream if is_stream else split
        seed, index = self._agree_on_seed(_seed_of(loader, strategy.rank_random.initial_seed()), number, shard)
        arguments = (loader, strategy.data_rank, strategy.data_world_size, seed, index, shard, exact)
        equal_shapes = strategy.root_device.type == "xla"
        source: Source
        if is_stream:
            from fabric._data.streams.source import StreamSource

            source = StreamSource(*arguments)
            source.compare_ranks(strategy, split)
        elif has_plain_sampler(loader):
            source = IndexedSource(*arguments, equal_shapes)
        else:
            from fabric._data.indexed.custom_source import CustomSource, check_tensor_parallel_sampler

            check_tensor_parallel_sampler(loader, strategy.data_world_size, strategy.comm.size)
            source = CustomSource(*arguments, equal_shapes)
        source.rank_random = strategy.rank_random
        to_device = None
        if move and strategy.root_device.type != "cpu":
            from fabric._data.reading.to_device import on_device

            start_copy = partial(strategy.accelerator.to_device_async, device=strategy.root_device)
            to_device = partial(on_device, start_copy=start_copy, can_read_ahead=source.can_read_ahead)
        result = FabricLoader(source, number, to_device, self._training, self._weights, strategy.comm.timeline)

        if strategy.comm.size > 1 and shard and isinstance(source, IndexedSource) and not source.per_rank:
            check_same_data(source.summary(result.epoch) if source.ranks > 1 else [], loader.dataset, strategy.comm)
        if exact and strategy.shards_model and source.ranks > 1 and not source.per_rank:
            from fabric._data.indexed.last_batch import check_equal_steps

            check_equal_steps(source, strategy.name)
        return result

    def _agree_on_seed(self, seed: int, number: LoaderNumber, shard: bool) -> tuple[int, int]:
        """The seed and index of the first rank that must see the same order as this one."""
        comm, data_rank = self._strategy.comm, self._strategy.data_rank
        has_tensor_parallel_groups = self._strategy.data_world_size < comm.size
        if not shard and not has_tensor_parallel_groups:
            return seed, number.index  # without a collective, so one rank may set such a loader up alone
        with comm.call("setup_dataloaders"):
            offers = comm.all_gather_object((data_rank, seed, number.index, number.saved_index))
            self._strategy.rank_random.compare_seeds()
        if not shard:
            offers = [offer for offer in offers if offer[0] == data_rank]
        _, seed, index, number.saved_index = offers[0]
        return seed, index


def _seed_of(loader: DataLoader[Any], global_seed: int) -> int:
    """The seed of the loader's generator, or else of a sampler's, or else torch's global one."""
    for part in (loader, *nested_objects(loader.batch_sampler, loader.sampler)):
        generator = getattr(part, "generator", None)
        if isinstance(generator, torch.Generator):
            return generator.initial_seed()
    return global_seed
