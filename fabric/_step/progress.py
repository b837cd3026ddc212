"""What a checkpoint holds of a set-up optimizer beside its state dict: its strategy's state, and a step in progress."""

from typing import Any

from fabric._step.engine import GradientEngine
from fabric._step.gradients.registry import OptimizerRecord
from fabric.errors import UsageError

Part = dict[str, Any]


def capture(engine: GradientEngine, record: OptimizerRecord) -> tuple[Part, Part]:
    """The part that all ranks have in common, which may hold sharded tensors, and this rank's own."""
    strategy = engine.strategy
    common_extra, own_extra = record.step.extra_state()
    common: Part = {"update": common_extra, "strategy": strategy.name}
    own: Part = {"update": own_extra}
    if any(state.grad_sync.unreduced_grads() for state in record.states):
        raise UsageError(
            "Gradients that accumulate_unsharded holds back cannot be saved. Save after an optimizer step."
        )
    if not engine.has_pending_gradients(record):
        return common, own
    from fabric._step import saved_gradients

    common_gradients, own_gradients = saved_gradients.capture(engine, record)
    return common | common_gradients, own | own_gradients


def restore(engine: GradientEngine, record: OptimizerRecord, common: Part | None, ranks: list[Part]) -> None:
    """The reverse of `capture`, given every saved rank's own part. `common` is None if the checkpoint has neither."""
    strategy = engine.strategy
    same_size = len(ranks) == strategy.world_size
    same_strategy = common is not None and common["strategy"] == strategy.name
    if common is not None and same_strategy:
        record.step.load_extra_state(common["update"], ranks[strategy.global_rank]["update"] if same_size else None)
    else:
        record.step.load_extra_state(None, None)
    if engine.registry.has_changed(record):
        engine.assign(record)
    for parameter in record.parameters:
        parameter.grad = None
    for state in record.states:
        state.reset()
    record.stepped_at = engine.backwards
    if common is None or "gradients" not in common:
        return
    from fabric._step import saved_gradients

    saved_gradients.restore(engine, record, common, ranks, same_ranks=same_size and same_strategy)
