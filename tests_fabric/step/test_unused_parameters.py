"""Under default DDP a backward pass may miss parameters, on some ranks or on all, as it may in one process."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric.strategies import DDPStrategy
from tests_fabric.helpers.comparing import assert_as_plain, batches, mse, set_up
from tests_fabric.helpers.costs import collectives, host_waits
from tests_fabric.helpers.harness import GLOO, JOBS, Job, assert_close, on_ranks, seeded, share, token_batches, weights


class GivesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, parameter):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Branches(nn.Module):
    """A row uses a branch if its input of that number is large. Nothing uses `spare`, and `mute` gets None."""

    def __init__(self, reentrant=False):
        super().__init__()
        with seeded(0):
            self.branches = nn.ModuleList(nn.Linear(4, 1) for _ in range(4))
            self.trunk, self.spare, self.mute = nn.Linear(4, 1), nn.Linear(4, 1), nn.Parameter(torch.ones(1))
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant:  # so that every gradient comes from a pass inside the pass
            return checkpoint(self.route, x.requires_grad_(), use_reentrant=True)
        return self.route(x)

    def route(self, x):
        output = GivesNone.apply(self.trunk(x), self.mute)
        for number, branch in enumerate(self.branches):
            if (uses_it := x[:, number, None] > 1.2).any():
                output = output + branch(x) * uses_it
        return output


def _decaying(parameters):
    """Weight decay and momentum tell a gradient of None from one of zeros."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.1)


@on_ranks(["ddp2", "ddp3-gloo", "zero3", "cuda-gloo2"])
def test_parameters_that_steps_and_ranks_leave_out(fabric):
    def loop(own, bare, reentrant):
        model, optimizer = set_up(own, Branches(reentrant), _decaying)
        for number, (inputs, targets) in enumerate(batches(own, 9)):
            with own.no_backward_sync(model, enabled=number % 3 == 1):
                loss = mse(model(inputs), targets)
                loss.backward() if bare else own.backward(loss)
            if number % 3 != 1:
                assert model.spare.weight.grad is None and model.mute.grad is None
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    for options in [(False, False), (True, False), (False, True), (True, True)]:
        assert_as_plain(fabric, lambda own, options=options: loop(own, *options))


class NormedBranches(Branches):
    def __init__(self):
        super().__init__()
        del self.spare, self.mute
        with seeded(1):
            self.stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.last = nn.Parameter(torch.ones(1))

    def forward(self, x):
        """Only the first rank has the first row, and so uses `last`."""
        hidden, is_first = self.stem(x[:, :4]), x[:, 4:] == 0
        output = self.trunk(hidden) + sum(branch(hidden) for branch in self.branches)
        return output + self.last * is_first if is_first.any() else output


def _train_normed_branches(fabric):
    def loop(own):
        model, optimizer = set_up(own, NormedBranches(), _decaying)
        rows = torch.arange(12.0)[:, None]
        for inputs, targets in batches(own):
            optimizer.zero_grad()
            own.backward(mse(model(torch.cat([inputs, share(own, [rows])[0] if own is fabric else rows], 1)), targets))
            optimizer.step()
        return model

    assert_as_plain(fabric, loop)


def test_buckets_that_leave_late_on_one_rank_do_not_meet_the_collectives_of_batch_norm():
    Job(partial(DDPStrategy, bucket_cap_mb=1e-6), 3, env=GLOO).run(_train_normed_branches)


class Droppable(nn.Sequential):
    def forward(self, x, is_dropped):
        x = self[0](x)
        return x if is_dropped else x + self[1](x)


@on_ranks(["ddp2", "ddp2-gloo", "cuda-gloo2"])
def test_two_models_of_one_pass_may_drop_layers_on_different_ranks(fabric):
    def models():
        with seeded(0):
            return [Droppable(nn.Linear(4, 4), nn.Linear(4, 4)).to(fabric.device) for _ in range(2)]

    def loss(encoder, decoder, rank, dropped):
        inputs = torch.full((4,), 1.0 + rank, device=fabric.device)
        return decoder(encoder(inputs, dropped[0] == rank), dropped[1] == rank).square().mean()

    for backward in (fabric.backward, torch.Tensor.backward):
        for dropped, order in [((None, 0), 1), ((1, 0), 1), ((1, 0), -1)]:
            plain, own = models(), [fabric.setup(model) for model in models()[::order]][::order]
            (sum(loss(*plain, rank, dropped) for rank in range(2)) / 2).backward()
            backward(loss(*own, fabric.global_rank, dropped))
            assert_close(*([p.grad for model in pair for p in model.parameters()] for pair in (own, plain)))


def _bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    with seeded(0):
        return transformers.BertModel(transformers.BertConfig(intermediate_size=8, **sizes)).eval()


def _train_on_mean_pooling(fabric):
    def train(model, optimizer, backward, cut):
        for tokens, _ in map(cut, token_batches(2)):
            optimizer.zero_grad()
            backward(model(tokens).last_hidden_state.mean(1)[:, 0].square().mean())
            optimizer.step()
        return weights(model)

    plain, model = _bert(), _bert()
    found = train(*fabric.setup(model, _decaying(model.parameters())), fabric.backward, lambda b: share(fabric, b))
    assert_close(found, train(plain, _decaying(plain.parameters()), torch.Tensor.backward, tuple))


def test_berts_pooler_may_go_unused():
    _bert()  # imported once, before the ranks are forked
    JOBS["ddp3"].run(_train_on_mean_pooling)


@on_ranks(["cuda-ddp2"])
def test_a_model_that_uses_all_its_parameters_overlaps_and_never_waits(fabric):
    model = fabric.setup(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))))
    inputs, sent_before_the_end = torch.ones(2, 600, device=fabric.device), []
    fabric.backward(model(inputs).sum())
    with collectives() as calls, host_waits() as waits:
        model[0].weight.register_hook(lambda _: sent_before_the_end.append(len(calls)))
        fabric.backward(model(inputs).sum())
    assert (sent_before_the_end, len(calls), waits) == ([1], 2, [])
