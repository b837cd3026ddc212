"""Random numbers inside a model whose forward communicates: dropout on split features, and layer drop.

Tensor partners draw the same numbers, since they hold the same activations. But from a colwise layer to the next
rowwise one each has other features, so there the generators are forked by rank. Data ranks draw different numbers. But
if they hold shards they must run the same layers, so transformers' layer drop is decided by one rank's numbers.

Activation checkpointing runs these hooks again, from any point and perhaps not to the end. So whether a fork is open is
read from the generator's seed, which it restores.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards
from fabric._core.tensors.torch_private import parameter_slots
from fabric._parallel.mesh import Mesh
from fabric._parallel.randomness.generators import Fork, Generators

_FORKS_KEPT = 1024


def add_hooks(model: nn.Module, mesh: Mesh, generators: Generators) -> None:
    """Called once the model is sharded."""
    axes = [axis.name for axis in mesh.axes if not axis.splits_data and axis.size > 1]
    if axes:
        _fork_split_regions(model, axes, _Forks(generators, mesh.batch_comm.rank))
    if mesh.loss_count > 1:
        for module in model.modules():
            if _is_probability(getattr(module, "layerdrop", None)):
                _LayerDrop(module, mesh, generators)


class _Forks:
    """Hooks that fork the generators and join them."""

    def __init__(self, generators: Generators, index: int) -> None:
        self._generators, self._index = generators, index
        self._by_seed: dict[int, Fork] = {}
        """Recent forks, also those that were joined: a recomputation may begin inside one."""

    def fork(self, *_: Any) -> None:
        """Fork, unless one of these forks is open."""
        generators = self._generators
        if generators.host.initial_seed() in self._by_seed or generators.accelerator.is_capturing():
            return
        fork = generators.fork(self._index)
        self._by_seed[fork.seed] = fork
        if len(self._by_seed) > _FORKS_KEPT:
            del self._by_seed[next(iter(self._by_seed))]

    def fork_if_split(self, layer: Any, _: Any, output: Any) -> None:
        """Fork after a colwise layer that has neither gathered its output nor left it a DTensor."""
        if isinstance(output, Tensor) and not shards.is_sharded(output) and output.shape[-1] < layer.out_features:
            self.fork()

    def join(self, *_: Any) -> None:
        """Join the fork that is open, if any."""
        if (fork := self._by_seed.get(self._generators.host.initial_seed())) is not None:
            self._generators.join(fork)


class _EagerHook:
    """A hook that the compiler cannot trace. It breaks the graph only where a dropout is known to need it."""

    def __init__(self, hook: Callable[..., None], breaks_graph: bool) -> None:
        self._hook, self._breaks_graph = hook, breaks_graph

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._hook(module, *args)
        elif self._breaks_graph and module.training:
            torch.compiler.disable(self._hook)(module, *args)


def _fork_split_regions(model: nn.Module, axes: list[str], forks: _Forks) -> None:
    layers = list(_split_layers(model, axes, (model,)))
    with_rowwise = {parent for _, is_colwise, parents in layers if not is_colwise for parent in parents}
    owners: dict[nn.Module, bool] = {}
    for layer, is_colwise, parents in layers:
        # A region ends, at the latest, with the innermost module that holds a rowwise layer.
        owner = next((parent for parent in reversed(parents) if parent in with_rowwise), model)
        if owner not in owners:
            owners[owner] = _has_dropout(owner)
        join = _EagerHook(forks.join, owners[owner])
        if is_colwise:
            if hasattr(layer, "base_layer"):  # LoRA's dropout acts on the whole input
                layer.register_forward_pre_hook(join)
            layer.register_forward_hook(_EagerHook(forks.fork_if_split, owners[owner]))
        else:
            layer.register_forward_hook(join)
    for owner, has_dropout in owners.items():
        owner.register_forward_hook(_EagerHook(forks.join, has_dropout), always_call=True)


def _split_layers(
    module: nn.Module, axes: list[str], parents: tuple[nn.Module, ...]
) -> Iterator[tuple[nn.Module, bool, tuple[nn.Module, ...]]]:
    """Each linear layer that is split, whether it is colwise, and the modules that hold it. An adapter is one layer."""
    for child in module.children():
        if not hasattr(child, "out_features"):
            yield from _split_layers(child, axes, (*parents, child))
            continue
        weight: Any = parameter_slots(getattr(child, "base_layer", child)).get("weight")
        if shards.is_sharded(weight):
            for name, placement in zip(weight.device_mesh.mesh_dim_names or (), weight.placements, strict=False):
                if name in axes and placement.is_shard():
                    yield child, placement.dim == 0, parents


def _has_dropout(owner: nn.Module) -> bool:
    """Whether it holds a dropout layer, or a rate under a name such as `attention_dropout`."""
    return any(
        ("drop" in name or "Drop" in type(module).__name__) and _is_probability(value)
        for module in owner.modules()
        for name, value in vars(module).items()
    )


def _is_probability(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


class _LayerDrop:
    """Gives a module that has a `layerdrop` rate the same CPU generator on all ranks, and its layers their own."""

    def __init__(self, module: nn.Module, mesh: Mesh, generators: Generators) -> None:
        self._comm, self._generators = mesh.data_comm, generators
        self._own_state: Tensor | None = None
        module.register_forward_pre_hook(_EagerHook(self._agree, breaks_graph=True))
        module.register_forward_hook(_EagerHook(self._restore, breaks_graph=True), always_call=True)
        forks = _Forks(generators, mesh.loss_index_of(mesh.comm.rank))
        for child in module.children():
            for layer in child if isinstance(child, nn.ModuleList) else ():
                layer.register_forward_pre_hook(_EagerHook(forks.fork, breaks_graph=True))
                layer.register_forward_hook(_EagerHook(forks.join, breaks_graph=True), always_call=True)

    def _agree(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            host = self._generators.host
            seed = int(torch.randint(2**62, (), generator=host, device="cpu"))
            self._own_state = host.get_state()
            host.manual_seed(self._comm.all_gather_object(seed)[0])

    def _restore(self, *_: Any) -> None:
        if self._own_state is not None:
            self._generators.host.set_state(self._own_state)
            self._own_state = None
