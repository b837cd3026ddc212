"""Loading what comes back with an optimizer: its step in progress, the loss scale and each rank's random state.

A checkpoint has these under `__fabric__`. Without that key, the optimizers only forget the step that they were in.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load.optimizer_order import OrderRestorer
from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source
from fabric._data.setup import LoaderSetup
from fabric._step import progress
from fabric._step.engine import GradientEngine
from fabric._step.optimizer import find_record


class TrainingRestorer(Restorer):
    """The load of the training state. `optimizers` are those that are being loaded, by their keys in it."""

    def __init__(
        self, source: Source, optimizers: Mapping[str, OrderRestorer], engine: GradientEngine, loaders: LoaderSetup
    ) -> None:
        self._source, self._optimizers = source, optimizers
        self._engine, self._loaders = engine, loaders
        self._saved: Any = source.saved.get(KEY) if optimizers and isinstance(source.saved, Mapping) else None
        self._ranks: list[dict[str, Any]] = []
        self._own: dict[str, Any] = {}
        """This rank's item of `_ranks`, or rank 0's if the number of ranks has changed."""

    @override
    def check(self) -> None:
        if self._saved is None:
            return
        source, strategy = self._source, self._engine.strategy
        self._ranks = list(self._saved["ranks"])
        rank = strategy.global_rank if len(self._ranks) == strategy.world_size else 0
        self._own = self._ranks[rank] = source.read(self._ranks[rank])  # the others may stay in the file
        for name, order in self._optimizers.items():
            common = self._saved["optimizers"].get(name)
            if common is None or find_record(order.optimizer) is None:
                continue
            common.update({key: source.read(part) for key, part in common.items() if key != "gradients"})
            gradients = common.get("gradients", {})
            self._check_gradients(
                name, gradients | self._own["optimizers"][name].get("gradients", {}), order.parameters
            )
            for index, gradient in gradients.items():
                gradients[index] = source.read_like(gradient, order.parameters[index], keep=False)

    def _check_gradients(self, name: str, gradients: Mapping[int, Any], parameters: list[Tensor]) -> None:
        for index, gradient in gradients.items():
            at = (KEY, "optimizers", name, "gradients", index)
            if index >= len(parameters):
                raise self._source.mismatch(at, f"belongs to none of the optimizer's {len(parameters)} parameters")
            if not nn.parameter.is_lazy(parameters[index]):
                self._source.check_shape(parameters[index], gradient, at)

    @override
    def apply(self) -> None:
        engine, saved = self._engine, self._saved
        for name, order in self._optimizers.items():
            if (record := find_record(order.optimizer)) is not None:
                common = saved["optimizers"].get(name) if saved else None
                progress.restore(engine, record, common, [own["optimizers"].get(name) for own in self._ranks])
                record.is_half_stepped, record.steps = False, 0  # all ranks are at one step again
        if saved is None:
            return
        if engine.loss_scale and saved["loss_scale"]:
            engine.loss_scale.load_state_dict(saved["loss_scale"])
        engine.strategy.rank_random.load_state_dicts([own["random"] for own in self._ranks])
        if "loaders" in self._own:
            self._loaders.load_state_dict(self._own["loaders"])
