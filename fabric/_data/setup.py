"""Setting up a loader: choosing its source and its seed, and checking that the ranks' shards fit together."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric._data.indexed.dataset_check import check_same_dataset
from fabric._data.indexed.source import IndexedSource, existing_shard_count
from fabric._data.loader import FabricLoader
from fabric._data.numbering import LoaderNumber, LoaderNumbering
from fabric._data.reading.nested import nested_objects
from fabric._data.reading.source import Source
from fabric._data.training import Engine, Training
from fabric._data.uneven_steps import BatchWeights
from fabric.errors import ConfigError, MismatchError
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
        self._numbering.load_state_dict(state)
        self._training.was_resumed = True

    def set_up(
        self, loader: DataLoader[Any], *, split: bool, move: bool, exact: bool | None, split_stream: bool
    ) -> FabricLoader:
        """See `Fabric.setup_dataloaders`. `split` is its `use_distributed_sampler`, and `move` its `move_to_device`."""
        strategy = self._strategy
        number = self._numbering.take(loader)
        is_stream = isinstance(loader.dataset, IterableDataset)
        self._check_tensor_parallel_sampler(loader)

        shard = split_stream if is_stream else split
        seed, index = self._agree_on_seed(_seed_of(loader, strategy.rank_random.initial_seed()), number, shard)
        arguments = (loader, strategy.data_rank, strategy.data_world_size, seed, index, shard, exact)
        source: Source
        if is_stream:
            from fabric._data.streams.source import StreamSource

            source = StreamSource(*arguments)
            source.compare_ranks(strategy, split)
        else:
            source = IndexedSource(*arguments, equal_shapes=strategy.root_device.type == "xla")
        source.rank_random = strategy.rank_random
        to_device = None
        if move and strategy.root_device.type != "cpu":
            to_device = partial(strategy.accelerator.to_device_async, device=strategy.root_device)
        result = FabricLoader(source, number, to_device, self._training, self._weights, strategy.comm.timeline)

        if strategy.data_world_size > 1 and not source.per_rank:
            if isinstance(source, IndexedSource) and shard:
                self._check_same_order(source, result.epoch)
            if exact and strategy.shards_model:
                self._check_equal_steps(source)
        if strategy.comm.size > 1 and shard and not is_stream and not source.per_rank:
            check_same_dataset(loader.dataset, strategy.comm)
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

    def _check_tensor_parallel_sampler(self, loader: DataLoader[Any]) -> None:
        world_size = self._strategy.comm.size
        if self._strategy.data_world_size < world_size and existing_shard_count(loader) == world_size:
            raise ConfigError(
                f"The loader's sampler splits the data among all {world_size} ranks, but the ranks of a "
                "tensor-parallel group need the same batches. Give the loader a sampler of the whole data set."
            )

    def _check_same_order(self, source: IndexedSource, epoch: int) -> None:
        comm = self._strategy.comm
        with comm.call("setup_dataloaders"):
            summaries = comm.all_gather_object(source.summary(epoch))
        for rank, summary in enumerate(summaries):
            if summary != summaries[0]:
                raise MismatchError(
                    "The ranks' loaders differ, so their shards would overlap.\n"
                    f"  rank 0: {', '.join(summaries[0])}\n"
                    f"  rank {rank}: {', '.join(summary)}\n"
                    "Build the loader alike on every rank (seed before a random split). If each rank has data of its "
                    "own, pass use_distributed_sampler=False."
                )

    def _check_equal_steps(self, source: Source) -> None:
        if not isinstance(source, IndexedSource) or source.has_unequal_steps():
            raise ConfigError(
                f"With exact=True some ranks would end a step early here, and under {self._strategy.name} the others' "
                "forward would wait for them. Use a larger batch, or drop exact=True and leave out the last "
                "loader.padding rows."
            )


def _seed_of(loader: DataLoader[Any], global_seed: int) -> int:
    """The seed of the loader's generator, or else of a sampler's, or else torch's global one."""
    for part in (loader, *nested_objects(loader.batch_sampler, loader.sampler)):
        generator = getattr(part, "generator", None)
        if isinstance(generator, torch.Generator):
            return generator.initial_seed()
    return global_seed
