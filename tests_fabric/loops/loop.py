"""The description of one training loop, and drawing one from a seed."""

import random
from dataclasses import dataclass, field, fields

STEPS, EPOCHS = 4, 2
ROWS = 12
"""The rows of a global micro-batch, which 1, 2 or 3 ranks share evenly."""


def feature(default, *others, chance=0.3):
    """A field that has its default, as in the textbook loop, or with this chance one of the other values."""
    return field(default=default, metadata={"others": others, "chance": chance})


@dataclass(frozen=True, repr=False)
class Loop:
    """It prints as the expression that builds it, without the fields that have their defaults."""

    seed: int = 0
    """Gives the initial weights, the data and the counts of items."""

    precision: str = feature("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-mixed", "16-true")
    overflow_at: int | None = feature(None, 0, 1, 2, chance=0.6)
    """In fp16, the step in which the last rank's first loss is infinite."""

    # The model
    layout: str = feature("whole", "chained", "nested", "shared", "shared_and_set_up", chance=0.4)
    """How the body and the head are set up. In the shared layouts there are two heads on one body."""
    heads_take_turns: bool = feature(False, True, chance=0.5)
    """Each step trains one of the two heads, rather than both."""
    experts: str | None = feature(None, "attributes", "module_list", chance=0.15)
    """Ranks use different experts. FSDP makes a unit of each member of a ModuleList."""
    checkpointing: str | None = feature(None, "reentrant", "non_reentrant", chance=0.2)
    change: str | None = feature(None, "freeze", "unfreeze", "add_layer", "replace_layer", "replace_parameter")
    """What happens to the model before the third step."""

    # The optimizers
    optimizer: str = feature(
        "sgd",
        *("adamw", "fused_adamw", "closure", "sam_closure", "sam_two_calls"),
        *("lookahead", "schedule_free", "stacked_muon", "global_norm"),
        chance=0.6,
    )
    second_optimizer: str | None = feature(None, "head", "biases", "overlapping", "not_set_up", chance=0.35)
    """Which parameters a further SGD steps. The one that is not set up has the biases."""
    replaces_optimizer: bool = feature(False, True, chance=0.15)
    """Before the third step, a new optimizer takes over from the first, which stays alive."""
    outside_parameter: bool = feature(False, True, chance=0.15)
    """The optimizer also trains a temperature that is in no module."""

    # The loss
    side_loss: bool = feature(False, True, chance=0.15)
    """The head keeps a further loss in an attribute."""
    penalty: str | None = feature(None, "gradient", "weights", chance=0.2)
    forwards: int = feature(1, 2, chance=0.15)
    """How many forwards make up one loss."""
    backwards: int = feature(1, 2, chance=0.1)
    """How many backward passes go through one graph."""
    extra_forward: str | None = feature(None, "no_grad", "inference_mode", "with_grad")
    extra_forward_before: str = feature("forward", "backward", "step", chance=0.67)

    # The step
    micro_batches: int = feature(1, 2, 2, 3, chance=0.5)
    no_sync: str | None = feature(None, "all_but_last", "all_but_last", "all", chance=0.5)
    counts: str | None = feature(None, "unequal", "with_zeros", chance=0.4)
    """Rows have different numbers of items, and each backward pass is given their sum as its `weight`."""
    clear_by: str = feature(
        "optimizer", "optimizer_zeros", "model", "model_zeros", "assigning_none", "zero_", "data_zero_", chance=0.5
    )
    clear_before: str = feature("forward", "backward", "next_step", chance=0.5)
    discards_a_pass: bool = feature(False, True, chance=0.15)
    """The second step begins with a backward pass whose gradients are cleared, not stepped on."""
    edit: str | None = feature(None, "read", "halve", "halve_data", "clone", "zero_one", "drop_one", chance=0.25)
    edits_each_micro_batch: bool = feature(False, True, chance=0.4)
    clip: str | None = feature(None, "norm", "inf_norm", "value", "measure", chance=0.4)

    # Data and checkpoints
    loader: str | None = feature(None, "textbook", "peek", "side_pass", "new_each_epoch", chance=0.35)
    stop_after: int | None = feature(None, *range(1, 9), chance=0.35)
    """After this many micro-batches the run is saved, and fresh objects go on from there."""

    def __repr__(self):
        given = [f"{name}={getattr(self, name)!r}" for name in ("seed", *self.features())]
        return f"Loop({', '.join(given)})"

    def features(self):
        """The names of the fields in which it differs from the textbook loop."""
        return [item.name for item in fields(self) if item.metadata and getattr(self, item.name) != item.default]

    @property
    def scales_loss(self):
        return self.precision.startswith("16")

    @property
    def has_two_heads(self):
        return self.layout.startswith("shared")

    @property
    def repeats_passes(self):
        """Whether the optimizer decides when the micro-batches of a step run, or needs them twice."""
        return self.optimizer in ("closure", "sam_closure", "sam_two_calls")

    @property
    def zeroes_by_hand(self):
        """Whether some gradients are zeroed in place, and not by a set-up model or optimizer."""
        if self.clear_by == "model_zeros":
            return self.outside_parameter or self.change in ("add_layer", "replace_layer", "replace_parameter")
        if self.clear_by == "optimizer_zeros":
            return self.second_optimizer == "not_set_up"
        return self.clear_by.endswith("zero_")

    @property
    def discards_gradients(self):
        """Whether some gradients are cleared with no `step()` on them."""
        return self.discards_a_pass or self.optimizer.startswith("sam")

    @property
    def stops_within_a_step(self):
        return self.stop_after is not None and self.stop_after % self.micro_batches > 0

    def _can_resume(self):
        if self.stop_after is None or self.stop_after >= STEPS * self.micro_batches:
            return False
        # A checkpoint holds no batches for a closure, and gradients only of optimizers that were set up.
        if self.stops_within_a_step and (self.repeats_passes or self.second_optimizer == "not_set_up"):
            return False
        # In plain PyTorch too, a resume turns a gradient of zeros into None, and an unused parameter stops decaying.
        leaves_some_unused = self.change == "freeze" or self.heads_take_turns or self.experts
        return not (leaves_some_unused and "zero" in self.clear_by)

    def idle_features(self):
        """The features that would do nothing, or that plain PyTorch cannot combine with the others."""
        is_idle = {
            "overflow_at": not self.scales_loss,
            "heads_take_turns": not self.has_two_heads,
            "extra_forward_before": self.extra_forward is None,
            "edits_each_micro_batch": self.edit is None or self.micro_batches == 1,
            "no_sync": self.no_sync == "all_but_last" and self.micro_batches == 1,
            "checkpointing": self.checkpointing == "reentrant" and self.penalty == "gradient",
            "stop_after": not self._can_resume(),
        }
        return [name for name in self.features() if is_idle.get(name)]

    def without(self, *names):
        """The same loop with these features, and any that are then idle, back at their defaults."""
        loop = Loop(self.seed, **{name: getattr(self, name) for name in self.features() if name not in names})
        return loop.without(*idle) if (idle := loop.idle_features()) else loop


def draw(seed):
    """The loop of a seed. Each field has a generator of its own, so a new field leaves the others as they were."""
    chosen = {}
    for item in fields(Loop):
        generator = random.Random(f"{seed} {item.name}")
        if item.metadata and generator.random() < item.metadata["chance"]:
            chosen[item.name] = generator.choice(item.metadata["others"])
    return Loop(seed, **chosen).without()
