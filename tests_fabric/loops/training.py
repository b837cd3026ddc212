"""Running a `Loop`. The same code runs on each rank and, through `plain.py`, in plain PyTorch."""

import math
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests_fabric.helpers.harness import whole
from tests_fabric.loops.loop import EPOCHS, ROWS, STEPS
from tests_fabric.loops.models import INPUTS, WIDTH, Body, Head
from tests_fabric.loops.optimizers import OPTIMIZERS

LOSS_FACTOR = 1 / 64
"""Keeps gradients so small that fp16 overflows only where the loop says so."""
CHANGE_AT = 2
TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
GRAD_MODES = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode, "with_grad": torch.enable_grad}
CLIPS = {
    "norm": {"max_norm": 0.01},
    "inf_norm": {"max_norm": 0.004, "norm_type": math.inf},
    "value": {"clip_val": 0.002},
    "measure": {"max_norm": 0},
}


class Training:
    """The objects of one run, and its loop."""

    def __init__(self, fabric, loop):
        self.fabric, self.loop = fabric, loop
        self.rank, self.ranks = fabric.strategy.data_rank, fabric.strategy.data_world_size
        self.done = 0
        """How many micro-batches have been trained on."""
        self.batches_of_step, self.norms, self.loader = [], [], None
        self.batches_per_epoch = STEPS // EPOCHS * loop.micro_batches
        self.replaced = set()
        """The parameters that are in an optimizer, but no longer in a model."""
        torch.manual_seed(loop.seed)
        self.make_data()
        self.make_models()
        self.make_optimizers()

    @property
    def step_number(self):
        return self.done // self.loop.micro_batches

    @property
    def dtype(self):
        """That of the parameters."""
        return TRUE_DTYPES.get(self.loop.precision, torch.float32)

    def own_rows(self, tensor):
        return tensor.chunk(self.ranks)[self.rank]

    # Setting up

    def make_data(self):
        loop = self.loop
        self.inputs = torch.randn(self.batches_per_epoch * ROWS, INPUTS).clamp(-2, 2)
        self.targets = torch.rand(len(self.inputs), 2) + 0.5
        shape = (STEPS, loop.micro_batches, ROWS)
        self.counts = torch.randint(1, 9, shape) if loop.counts else torch.ones(shape, dtype=torch.long)
        if loop.counts == "with_zeros":  # for half of a micro-batch, or for all of it, but never for a whole step
            kept = torch.rand(STEPS, loop.micro_batches, 2) < 0.5
            kept[range(STEPS), torch.randint(loop.micro_batches, (STEPS,)), torch.randint(2, (STEPS,))] = True
            if loop.overflow_at is not None:  # a loss of weight 0 cannot overflow
                kept[loop.overflow_at, 0, 1] = True
            self.counts *= kept.repeat_interleave(ROWS // 2, dim=2)

    def make_models(self):
        loop, set_up = self.loop, self.fabric.setup_module
        self.body = body = Body(loop)
        body.stem.requires_grad_(loop.change != "unfreeze")
        self.models = []
        if loop.layout in ("chained", "nested", "shared_and_set_up"):
            body = set_up(body)
            self.models.append(body)
        self.before_head = body if loop.layout == "chained" else nn.Identity()
        inner = nn.Identity() if loop.layout == "chained" else body
        self.heads = [Head(loop, inner) for _ in range(2 if loop.has_two_heads else 1)]
        self.set_up_heads = [set_up(head) for head in self.heads]
        self.models += self.set_up_heads
        self.outside = [nn.Parameter(torch.ones(2))] if loop.outside_parameter else []
        self.new_layer = nn.Linear(WIDTH, 2).to(self.dtype)

    def parameters(self):
        """Each one once, in the order of the models."""
        return list(dict.fromkeys(p for model in self.models for p in model.parameters())) + self.outside

    def make_optimizers(self):
        second_kind = self.loop.second_optimizer
        first, second = [p for p in self.parameters() if p.requires_grad], []
        if second_kind == "head":
            second = [p for head in self.heads for p in head.out.parameters()]
        elif second_kind is not None:
            second = [p for p in first if p.dim() == 1 and p not in set(self.outside)]
        if second_kind != "overlapping":
            first = [p for p in first if p not in set(second)]
        self.optimizers = [self.fabric.setup_optimizers(OPTIMIZERS[self.loop.optimizer](first))]
        if second:
            optimizer = OPTIMIZERS["sgd"](second, lr=1.0)
            self.optimizers.append(
                optimizer if second_kind == "not_set_up" else self.fabric.setup_optimizers(optimizer)
            )

    def change_model_and_optimizer(self):
        change, head, added = self.loop.change, self.heads[0], []
        if change == "freeze":
            self.body.stem.requires_grad_(False)
        elif change == "unfreeze":
            added = list(self.body.stem.requires_grad_(True).parameters())
        elif change == "add_layer":
            head.adapter, added = self.new_layer, list(self.new_layer.parameters())
        elif change == "replace_layer":
            head.out, added = self.new_layer, list(self.new_layer.parameters())
        elif change == "replace_parameter":
            head.out.weight, added = self.new_layer.weight, [self.new_layer.weight]
        held = {p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}
        with torch.no_grad():
            self.replaced = held - set(self.parameters())
        if added:
            self.optimizers[0].add_param_group({"params": added})
        if self.loop.replaces_optimizer:
            self.retired = self.optimizers[0]
            parameters = [p for group in self.retired.param_groups for p in group["params"]]
            self.optimizers[0] = self.fabric.setup_optimizers(OPTIMIZERS[self.loop.optimizer](parameters))

    # Data

    def make_loader(self):
        loader = DataLoader(range(len(self.inputs)), batch_size=ROWS // self.ranks, shuffle=True)
        self.loader = self.fabric.setup_dataloader(loader)

    def epoch(self, number):
        """This rank's row numbers, for each micro-batch that is left of an epoch."""
        kind, start = self.loop.loader, number * self.batches_per_epoch
        if kind is None:
            yield from map(self.own_rows, torch.arange(len(self.inputs)).split(ROWS)[self.done - start :])
            return
        if self.loader is None or (kind == "new_each_epoch" and self.done == start):
            self.make_loader()
        if kind == "peek" and self.done < start + self.batches_per_epoch:  # a resumed epoch may have no batch left
            next(iter(self.loader))
        for rows in self.loader:
            if kind == "side_pass" and self.done == start + 1:
                with torch.no_grad():
                    list(self.loader)
            yield rows

    # The loss

    def active_heads(self):
        """The numbers of the heads that this step trains."""
        return [self.step_number % 2] if self.loop.heads_take_turns else range(len(self.heads))

    def predict(self, x):
        route = torch.arange(ROWS) // (ROWS // 2)
        route[-1] += self.step_number % 2  # in even steps, no rank uses the third expert
        x = self.before_head(x)
        outputs = [self.set_up_heads[number](x, self.own_rows(route)) for number in self.active_heads()]
        output = sum(outputs) / len(outputs)
        return output * self.outside[0] if self.outside else output

    def loss(self, rows, counts):
        """The mean over this rank's items."""
        loop, x = self.loop, self.inputs[rows].requires_grad_(self.loop.penalty == "gradient")
        output = self.predict(x)
        by_row = (output - self.targets[rows]).square().mean(1)
        if loop.side_loss:
            by_row = by_row + sum(self.heads[number].side_loss for number in self.active_heads())
        if loop.penalty == "gradient":
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            by_row = by_row + slope.square().sum(1) / 2
        if loop.forwards == 2:
            by_row = by_row + self.predict(-x).square().mean(1) / 2
        loss = (by_row * counts).sum() / counts.sum().clamp(min=1)
        if loop.penalty == "weights":
            model = self.set_up_heads[self.active_heads()[0]]
            with self.fabric.full_parameters(model):
                loss = loss + 0.05 * sum(p.square().sum() for p in model.parameters())
        return loss * LOSS_FACTOR

    def extra_forward(self, before):
        if self.loop.extra_forward and self.loop.extra_forward_before == before:
            with GRAD_MODES[self.loop.extra_forward]():
                self.predict(self.own_rows(self.inputs[:ROWS]))

    # Gradients

    def clear(self):
        how = self.loop.clear_by
        if how.startswith("optimizer"):
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none=how == "optimizer")
        elif how.startswith("model"):
            for module in (*self.models, nn.ParameterList(self.outside)):
                module.zero_grad(set_to_none=how == "model")
        else:
            for parameter in self.parameters_with_gradients():
                if how == "assigning_none":
                    parameter.grad = None
                elif how == "zero_":
                    parameter.grad.zero_()
                else:
                    parameter.grad.data.zero_()
        for parameter in self.replaced:
            parameter.grad = None

    def parameters_with_gradients(self):
        held = [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        return [p for p in dict.fromkeys(held) if p.grad is not None]

    def edit(self):
        """Each edit is linear, so it does not matter whether gradients are averaged before it or after."""
        how = self.loop.edit
        for parameter in self.parameters_with_gradients():
            is_the_one = parameter.shape == (WIDTH, INPUTS)
            if how == "read":
                parameter.grad.abs()
            elif how == "halve":
                parameter.grad.mul_(0.5)
            elif how == "halve_data":
                parameter.grad.data.mul_(0.5)
            elif how == "clone":
                parameter.grad = parameter.grad.clone()
            elif how == "zero_one" and is_the_one:
                parameter.grad.zero_()
            elif how == "drop_one" and is_the_one:
                parameter.grad = None

    def weighted_backward(self, loss, count, **options):
        self.fabric.backward(loss, weight=count, **options)

    def backward(self, loss, count):
        loop = self.loop
        for remaining in reversed(range(loop.backwards)):
            if loop.counts:
                self.weighted_backward(loss, count / loop.backwards, retain_graph=remaining > 0)
            else:
                self.fabric.backward(loss / loop.micro_batches / loop.backwards, retain_graph=remaining > 0)

    def micro_batch(self, number, rows):
        loop, is_last = self.loop, number == self.loop.micro_batches - 1
        counts = self.own_rows(self.counts[self.step_number, number])
        skips_sync = loop.no_sync == "all" or (loop.no_sync == "all_but_last" and not is_last)
        if number == 0 and loop.clear_before == "forward":
            self.clear()
        self.extra_forward(before="forward")
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(self.fabric.no_backward_sync(model, enabled=skips_sync))
            loss = self.loss(rows, counts)
            if self.step_number == loop.overflow_at and number == 0 and self.rank == self.ranks - 1:
                loss = loss * math.inf
            if number == 0 and loop.clear_before == "backward":
                self.clear()
            self.extra_forward(before="backward")
            self.backward(loss, counts.sum())
        if loop.edit and (is_last or loop.edits_each_micro_batch):
            self.edit()
        if is_last and loop.clip:
            self.clip()
        return loss

    def clip(self):
        set_up = self.optimizers[:1] if self.loop.second_optimizer == "not_set_up" else self.optimizers
        for optimizer in set_up:
            norm = self.fabric.clip_gradients(self.models[-1], optimizer, **CLIPS[self.loop.clip])
            if self.step_number != self.loop.overflow_at:
                self.norms.append(norm.item())

    # The step

    def run_micro_batches(self):
        """All those of the step at once. This is the closure."""
        if self.loop.clear_before == "next_step":
            self.clear()
        losses = [self.micro_batch(number, rows) for number, rows in enumerate(self.batches_of_step)]
        return losses[-1]

    def update(self):
        kind, (first, *others) = self.loop.optimizer, self.optimizers
        if kind in ("closure", "sam_closure"):
            first.step(self.run_micro_batches)
        elif kind == "sam_two_calls":
            first.first_step()
            self.run_micro_batches()
            first.second_step()
        else:
            first.step()
        for optimizer in others:
            optimizer.step()

    def begin_step(self, rows):
        self.batches_of_step = []
        if self.step_number == CHANGE_AT:
            self.change_model_and_optimizer()
        if self.step_number == 1 and self.loop.discards_a_pass:
            self.backward(self.loss(rows, torch.ones(len(rows))), torch.tensor(100.0))
            if self.loop.clear_before == "next_step":
                self.clear()

    def train_on(self, rows):
        loop, number = self.loop, self.done % self.loop.micro_batches
        if number == 0:
            self.begin_step(rows)
        self.batches_of_step.append(rows)
        if loop.optimizer != "closure":
            self.micro_batch(number, rows)
        if number == loop.micro_batches - 1:
            self.extra_forward(before="step")
            self.update()
            if loop.clear_before == "next_step":
                self.clear()
            if loop.optimizer == "schedule_free" and self.step_number == 1:
                self.optimizers[0].eval()
                self.optimizers[0].train()
        self.done += 1

    def train(self, checkpoint=None):
        """Train to the end. With a path, save there at the loop's stop, and go on."""
        epoch_of_last_batch = max(self.done - 1, 0) // self.batches_per_epoch
        for number in range(epoch_of_last_batch, EPOCHS):
            for rows in self.epoch(number):
                self.train_on(rows)
                if checkpoint and self.done == self.loop.stop_after:
                    self.fabric.save(checkpoint, self.state())
        if self.loop.optimizer == "schedule_free":
            self.optimizers[0].eval()

    # Checkpoints and results

    def state(self):
        state = {"models": self.models, "optimizers": self.optimizers, "outside": nn.ParameterList(self.outside)}
        return state | {"loader": self.loader} if self.loop.loader else state

    def resume(self, checkpoint):
        self.done = self.loop.stop_after
        if self.done > CHANGE_AT * self.loop.micro_batches:
            self.change_model_and_optimizer()
        if self.loop.loader:
            self.make_loader()
        self.fabric.load(checkpoint, self.state())

    @torch.no_grad()
    def weights(self):
        """All of them, gathered, in one row."""
        return torch.cat([whole(parameter).double().flatten() for parameter in self.parameters()])
