"""Each private name of torch that fabric uses still does its job. Run this file first on a new torch."""

import ast
import copy
import functools
import os
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fabric._core.tensors import torch_private
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import ROOT, assert_same, jobs, on_ranks

PRIVATE_FILE = Path(torch_private.__file__)


def test_operations_on_lists():
    values = [torch.zeros(2), torch.zeros(1)]
    torch_private.foreach_copy_(values, [torch.tensor([3.0, -4.0]), torch.tensor([1.0])])
    torch_private.foreach_mul_(values, torch.tensor(2.0))
    assert torch.stack(torch_private.foreach_norm(values, 2)).tolist() == [10, 2]
    assert torch_private.foreach_norm([torch.ones(1).half()], 2, torch.float32)[0].dtype == torch.float32
    torch_private.foreach_clamp_min_(values, -4)
    torch_private.foreach_clamp_max_(values, 4)
    found = torch.zeros(())
    torch_private.foreach_unscale_and_check_(values, found, torch.tensor(0.5))
    assert (torch.cat(values).tolist(), found.item()) == ([2, -2, 1], 0)
    torch_private.foreach_unscale_and_check_([torch.tensor([torch.inf])], found, torch.tensor(0.5))
    assert found.item() == 1


@on_ranks(["ddp2"])
def test_a_join_tells_whether_it_is_enabled(fabric):
    joinable = fabric.setup(nn.Linear(1, 1))._forward_module
    for enable in (True, False):
        Join([joinable], enable=enable)
        assert torch_private.is_join_enabled(joinable) is enable


def test_grouped_mm_is_what_transformers_experts_call():
    assert torch_private.grouped_mm.__name__ == torch.ops.aten._grouped_mm.__name__
    assert torch.ops.aten._grouped_mm.default._schema.arguments[2].name == "offs"


def test_nested_data():
    leaves, structure = torch_private.tree_flatten((1, {"a": [2]}))
    assert torch_private.tree_unflatten([-leaf for leaf in leaves], structure) == (-1, {"a": [-2]})


def test_tensors():
    tensor, other = torch.zeros(4), torch.ones(4)
    before = torch_private.version(tensor)
    tensor[1:].add_(1)
    assert torch_private.version(tensor) > before
    assert torch_private.view_base(tensor[1:][1:]) is torch_private.view_base(tensor) is tensor

    subclass = TwoTensor(tensor, other)
    assert torch_private.has_inner_tensors(subclass) and not torch_private.has_inner_tensors(tensor)
    assert list(map(id, torch_private.inner_tensors(subclass))) == [id(tensor), id(other)]
    rebuilt = torch_private.wrap_subclass(TwoTensor, *torch_private.unwrap_subclass(subclass), subclass.shape)
    assert rebuilt.a is tensor and rebuilt.b is other

    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    torch_private.sparse_values(uncoalesced).mul_(2)
    assert uncoalesced.to_dense().tolist() == [6, 0]


def test_a_subclass_chooses_its_device():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            is_device = func is torch.ops.prim.device.default
            return torch.device("cpu") if is_device else torch_private.subclass_with_own_device(cls, like)

    like = torch.zeros(3, 4, device="meta").t()[1:]
    wrapper = nn.Parameter(torch_private.subclass_with_own_device(Wrapper, like))
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == (like.shape, like.stride(), 1)
    assert wrapper.is_cpu and not wrapper.is_meta and vars(wrapper) == {torch_private.PARAMETER_FLAG: True}
    assert torch_private.tree_map_only(int, str, [1, {"a": 2.0}]) == ["1", {"a": 2.0}]


def test_operators():
    seen, aten, tensor = [], torch.ops.aten, torch.zeros(2)

    class Mode(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    with Mode() as mode:
        assert torch_private.dispatch_modes()[-1] is mode
        with torch_private.no_dispatch_modes():
            tensor.sum()
        tensor.double()
    assert list(map(torch_private.makes_a_copy, seen)) == [True]
    for operator, args, kwargs in [(aten.copy_.default, (tensor, 1), {}), (aten.eye.out, (2,), {"out": tensor})]:
        assert list(map(id, torch_private.written_arguments(operator, args, kwargs))) == [id(tensor)]
    assert aten.is_same_size.default in torch_private.dtensor_handlers()


def test_what_a_module_holds():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    parent = nn.Sequential(nn.Identity())
    torch_private.child_slots(parent)["0"] = norm
    torch_private.parameter_slots(norm)["weight"] = weight = nn.Parameter(torch.zeros(2))
    torch_private.buffer_slots(norm)["cache"] = cache = torch.ones(1)
    assert parent[0].weight is weight and parent[0].cache is cache
    assert torch_private.persistent_buffer_names(norm) == ["running_mean", "running_var", "num_batches_tracked"]
    torch_private.map_module_tensors(parent, lambda tensor: tensor + 1)
    assert (norm.weight.tolist(), norm.cache.tolist()) == ([1, 1], [2])


def test_a_module_that_moves_other_tensors_is_recognized():
    assert torch_private.moves_only_its_slots(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))
    assert not torch_private.moves_only_its_slots(nn.Sequential(nn.LSTM(1, 1)))


@pytest.mark.parametrize("name", torch_private.MODULE_METHODS_THAT_PARENTS_CALL)
def test_methods_that_a_parent_calls_on_its_child(name):
    parent, calls = nn.Sequential(nn.Identity()), []
    setattr(parent[0], name, lambda *args: calls.append(name))
    parent.double().load_state_dict({})
    assert calls == [name]


def test_copies_of_a_list_keep_their_strides():
    tensors = [torch.ones(2, 3).T, torch.eye(2).to_sparse()]
    copies = torch_private.foreach_clone(tensors)
    tensors[0].zero_()
    assert (copies[0].stride(), copies[0].sum(), copies[1].is_sparse) == ((1, 3), 6, True)


def test_the_operator_that_reads_a_number():
    assert torch_private.READ_NUMBER(torch.tensor(2.5)) == 2.5


def test_hooks_of_a_parameter_and_an_optimizer():
    parameter = torch.zeros(1, requires_grad=True)
    assert torch_private.gradient_hooks(parameter) == torch_private.post_accumulate_hooks(parameter) == []
    parameter.register_hook(print)
    parameter.register_post_accumulate_grad_hook(repr)
    assert (torch_private.gradient_hooks(parameter), torch_private.post_accumulate_hooks(parameter)) == (
        [print],
        [repr],
    )
    optimizer = torch.optim.SGD([parameter])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    assert [list(hooks.values()) for hooks in torch_private.step_hooks(optimizer)] == [[print], [repr]]
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(repr):
        assert {print, repr} <= set(torch_private.global_step_hooks())


@pytest.mark.cpu_only("it builds its own mesh, on the CPU")
@on_ranks(["fsdp2"])
def test_where_fsdp_keeps_a_parameter(fabric):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    record, *_ = torch_private.fsdp_parameters(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    assert torch_private.fsdp_slots(record) == [(model[0], "weight"), (model[1], "weight")]
    assert torch_private.fsdp_has_made(record, model[0].weight)
    model(torch.ones(2))
    assert torch_private.fsdp_has_made(record, model[0].weight)
    assert not torch_private.fsdp_has_made(record, model[0].bias) and not torch_private.fsdp_has_made(record, None)


@pytest.mark.cpu_only("it builds its own mesh, on the CPU")
@on_ranks(["fsdp2"])
def test_the_dtypes_of_fsdps_gradients(fabric):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = nn.Linear(2, 2).requires_grad_(False)
    weight, bias = torch_private.fsdp_parameters(
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    )
    model(torch.ones(2))
    model.reshard()
    model.requires_grad_(True)
    torch_private.fsdp_renew_dtypes(model)
    model(torch.ones(2)).sum().backward()
    assert model.weight.grad.dtype == torch.float32

    weight.unsharded_accumulated_grad = torch.ones(2, 2)
    model.unshard()
    model.bias.grad = torch.ones(2, dtype=torch.bfloat16)
    torch_private.fsdp_match_accumulated_dtype([weight, bias])
    assert [grad.dtype for grad in torch_private.fsdp_unreduced_grads(bias)] == [torch.float32]


def test_wrapped_modules():
    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)))
    compiled = torch.compile(inner, backend="eager")
    assert torch_private.uncompiled(compiled) is torch_private.uncompiled(inner) is inner
    names = [torch_private.without_wrapper_names(name) for name, _ in compiled.named_parameters()]
    assert names == ["0.weight", "0.bias"]


def test_a_modules_call_can_be_replaced_and_a_copy_leaves_that_out():
    module = nn.Identity()
    earlier = torch_private.replace_module_call(module, lambda x: earlier(x) + 1)
    assert module(1) == 2 and copy.deepcopy(module)(1) == 1


def test_a_function_can_be_compiled_only_inline():
    @torch_private.compiled_only_inline
    def marked(x):
        return x + torch.compiler.is_compiling()

    @torch.compiler.disable(recursive=False)
    def calls_eagerly(x):
        return marked(x)

    assert torch.compile(lambda x: marked(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1
    assert torch.compile(lambda x: calls_eagerly(x), backend="eager")(torch.zeros(())) == 0


def test_a_mode_can_keep_a_checkpoint_from_being_compiled_without_it():
    class Negates(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if torch.compiler.is_compiling():
                torch_private.run_eagerly_if_it_takes_code(func)
            return torch.neg(*args) if func is torch.abs else func(*args, **(kwargs or {}))

    compiled = torch.compile(lambda x: checkpoint(lambda x: torch.abs(x), x, use_reentrant=False), backend="eager")
    with Negates():
        assert compiled(torch.ones(1, requires_grad=True)).item() == -1


def test_initializers():
    for module in nn.Linear(2, 2), nn.MultiheadAttention(2, 1):
        weight = next(module.parameters())
        nn.init.zeros_(weight)
        torch_private.initializer(module)()
        assert weight.any()
    assert torch_private.initializer(nn.ReLU()) is None


def test_hooks_of_a_module():
    module = nn.Identity()
    handles = [
        module.register_forward_pre_hook(print, with_kwargs=True),
        module.register_forward_hook(print, always_call=True),
        module.register_full_backward_hook(print),
        module.register_state_dict_pre_hook(print),
        module.register_load_state_dict_post_hook(print),
    ]
    found = {key for hooks in torch_private.hook_dicts(module).values() for key in hooks}
    assert found == {handle.id for handle in handles}


def test_loading_of_state_dicts():
    plain, before, after = nn.Identity(), nn.Identity(), nn.Identity()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    norm = nn.BatchNorm1d(1)  # it overrides its loading, to accept the state dicts of its older versions
    modules = [plain, before, after, norm]
    assert [len(torch_private.loading_code(module)) for module in modules] == [3, 4, 4, 3]
    assert set(torch_private.loading_code(norm)) != set(torch_private.loading_code(plain))

    incomplete = OrderedDict(norm.state_dict().items())
    del incomplete["num_batches_tracked"]
    norm.load_state_dict(incomplete)  # with no version, it is taken for an old one
    torch_private.copy_state_dict_metadata(norm.state_dict(), incomplete)
    assert norm.load_state_dict(incomplete, strict=False).missing_keys == ["num_batches_tracked"]


def test_storage_record_of_a_checkpoint(tmp_path):
    dist.checkpoint.save({"weight": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    (written,) = dist.checkpoint.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    assert torch_private.checkpoint_storage_info(written.relative_path, written.offset, written.length) == written


def test_persistent_workers_stay_with_their_iterator():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    first = iter(loader)
    assert next(first).item() == 0
    torch_private.forget_persistent_workers(loader)
    assert iter(loader) is not first and next(first).item() == 1


def test_profiler():
    with torch.autograd.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_bad_fork():
    assert not torch_private.is_in_bad_fork("cpu") and not torch_private.is_in_bad_fork("cuda")
    assert callable(torch.cuda._is_in_bad_fork)  # or the answer would always be False


@pytest.mark.cuda
def test_bad_fork_after_cuda_has_started():
    torch.zeros(1, device="cuda")
    if (child := os.fork()) == 0:
        os._exit(int(torch_private.is_in_bad_fork("cuda")))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_callbacks_at_the_end_of_backward(reentrant):
    weight, events = torch.ones(1, requires_grad=True), []

    def at_end(name):
        events.append((name, weight.grad is not None, torch_private.is_inside_autograd_node()))

    def on_gradient(_):
        events.append(torch_private.is_inside_backward())
        for name in "first", "second":
            torch_private.queue_after_backward(functools.partial(at_end, name))

    weight.register_hook(on_gradient)
    checkpoint(lambda x: x * weight, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert events == [True, ("first", True, reentrant), ("second", True, reentrant)]
    assert not torch_private.is_inside_backward()


def test_an_inner_pass_can_queue_a_callback_for_the_end_of_the_outer_one():
    weight, x, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def at_end_of_inner():
        torch_private.queue_after_outer_backward(lambda: seen.append(x.grad is not None))

    weight.register_hook(lambda _: torch_private.queue_after_backward(at_end_of_inner))
    checkpoint(lambda x: x * weight, x, use_reentrant=True).backward()
    x.sum().backward()
    assert seen == [True]


def test_memory_can_be_read_outside_a_transform():
    outer = torch.ones(1)

    def scaled(x):
        with torch_private.outside_torch_func():
            factor = float(outer.numpy()[0])
        return x * factor

    assert torch.func.grad(scaled)(torch.zeros(())) == 1


def test_shapes_in_a_graph():
    weight = torch.ones(2, requires_grad=True)
    assert torch_private.has_scalar_output(weight.sum().grad_fn)
    assert not torch_private.has_scalar_output(weight.neg().grad_fn)


def test_versions_of_a_list():
    assert torch_private.versions([torch.empty(1), torch.empty(1).zero_()]) == [0, 1]


def test_is_inside_torch_func():
    seen = [torch_private.is_inside_torch_func()]

    def record(x):
        seen.append(torch_private.is_inside_torch_func())
        return x

    torch.func.vmap(record)(torch.ones(1))
    assert seen == [False, True]


def test_fused_optimizer_skips_its_own_step():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.AdamW([weight], fused=True)
    assert torch_private.can_skip_step_on_device(optimizer)
    assert not torch_private.can_skip_step_on_device(torch.optim.AdamW([weight]))
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    assert weight.item() == 1


@pytest.mark.filterwarnings("error")
def test_scheduler_accepts_a_replaced_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.step = step = lambda: torch_private.mark_step_called(optimizer)
    torch_private.hide_from_schedulers(step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step is step
    optimizer.step()
    scheduler.step()  # it warns if it believes that the optimizer has not stepped


def check_default_store(fabric):
    rank = fabric.global_rank
    torch_private.default_store().set(f"rank {rank}", "here")
    assert torch_private.default_store().get(f"rank {(rank + 1) % 3}") == b"here"


def check_dtensor(fabric):
    rank, mesh = fabric.global_rank, init_device_mesh("cpu", (3,))
    full = torch.arange(10.0).view(5, 2)
    tensor = distribute_tensor(full, mesh, [Shard(0)])
    shard = torch_private.dtensor_shard(tensor)
    assert_same(shard, full.chunk(3)[rank])
    assert list(map(id, torch_private.inner_tensors(tensor))) == [id(shard)]
    assert torch_private.dtensor_shard_bounds(tensor) == ((2 * rank, 0), tuple(shard.shape))
    assert_same(torch_private.dtensor_like(tensor, -shard.double()).full_tensor(), -full.double())
    uses, dtensor = [], type(tensor)

    def announce(used):
        uses.append(used)
        used.__class__ = dtensor  # as set-up's does, since torch 2.9 makes no view of a subclass

    subclass = torch_private.dtensor_subclass_that_announces_use(dtensor, announce)
    for use in (tensor.detach, tensor.to_local, tensor.full_tensor, lambda: tensor + 1, lambda: tensor + 1):
        tensor.__class__ = subclass
        use()
        assert uses and uses[0] is tensor
        uses.clear()
    tensor.__class__ = subclass
    assert torch_private.dtensor_shard_unannounced(tensor) is shard and not uses


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))


def check_ddp_buckets(fabric):
    """The last layer's bucket is sent first, before the first layer has a gradient, and no step changes that."""
    module, sent = layers(), []
    positions = {parameter: position for position, parameter in enumerate(module.parameters())}

    def record(_, bucket):
        sent.append(([positions[parameter] for parameter in bucket.parameters()], module[0].weight.grad is None))
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    ddp = torch_private.ReversedDDP(module, bucket_cap_mb=1e-6)
    ddp.register_comm_hook(None, record)
    for _ in range(3):
        module.zero_grad()
        ddp(torch.ones(4)).sum().backward()
    assert sent == [([2], True), ([1], True), ([0], False)] * 3


def check_ddp_reduction(fabric):
    rank = fabric.global_rank

    def gradient(model, scale):
        model.zero_grad()
        (model(torch.ones(4)).sum() * scale).backward()
        return next(model.parameters()).grad

    ddp = torch_private.ReversedDDP(layers())
    torch.testing.assert_close(gradient(ddp, rank), gradient(layers(), 1))
    assert ddp.has_finished_reducing()
    ddp.remove_hooks()
    assert_same(gradient(ddp, rank), gradient(layers(), rank))

    ddp = torch_private.ReversedDDP(layers())
    ddp(torch.ones(4))
    ddp.module[0](torch.ones(4)).sum().backward()  # which does not reach the other layers
    assert not ddp.has_finished_reducing()


def check_fsdp_units(fabric):
    mesh = init_device_mesh("cpu", (3,))
    root = nn.Sequential(layers())
    unit, attributes = root[0], set(vars(root))
    assert not torch_private.has_fsdp_units(root)
    fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    assert torch_private.has_fsdp_units(root) and not torch_private.is_managed_by_fsdp(root)
    assert torch_private.is_managed_by_fsdp(unit) and torch_private.is_managed_by_fsdp(unit[0])
    fully_shard(root, mesh=mesh)
    assert any(map(torch_private.is_composable_api_attribute, vars(root)))
    assert not any(map(torch_private.is_composable_api_attribute, attributes))

    assert getattr(unit[0], torch_private.FSDP_MANAGED_FLAG) is True
    records = torch_private.fsdp_parameters(unit)
    assert records[0].sharded_param is unit[0].weight and not torch_private.fsdp_parameters(root)
    assert torch_private.fsdp_has_default_collectives(unit) and not torch_private.fsdp_has_default_collectives(root)
    assert torch_private.fsdp_gathered(records[0]) is None and not torch_private.fsdp_is_gathered(unit)
    torch_private.fsdp_find_units_now(root)
    unit(torch.ones(4))  # this would have made the unit a root, and the next line an error
    root(torch.ones(4))
    unit.unshard()
    assert torch_private.fsdp_gathered(records[0]) is unit[0].weight and torch_private.fsdp_is_gathered(unit)


def check_fsdp_gradients(fabric):
    mesh = init_device_mesh("cpu", (3,))
    unit = fully_shard(layers(), mesh=mesh, reshard_after_forward=True)
    record = torch_private.fsdp_parameters(unit)[0]
    unit.set_requires_gradient_sync(False)
    unit(torch.ones(4)).sum().backward()
    assert [grad.shape for grad in torch_private.fsdp_unreduced_grads(record)] == [(4, 4)]
    torch_private.fsdp_drop_unreduced_grads(record)
    assert not torch_private.fsdp_unreduced_grads(record)
    unit(torch.ones(4)).sum().backward()
    unit.set_requires_gradient_sync(True)
    torch_private.fsdp_end_backward([unit])
    assert not torch_private.fsdp_unreduced_grads(record) and unit[0].weight.grad is not None


@pytest.mark.cpu_only("it builds its own mesh, on the CPU")
@cases(
    [check_default_store, check_dtensor, check_ddp_buckets, check_ddp_reduction, check_fsdp_units, check_fsdp_gradients]
)
@jobs(["ddp3-gloo"])
def test_distributed(job, case):
    case.run(job)


def test_autograd_grad_is_told_from_backward():
    leaf, answers = torch.ones((), requires_grad=True), []
    loss = leaf.exp()
    loss.register_hook(lambda _: answers.append(torch_private.is_gradient_returned(loss.grad_fn.next_functions[0][0])))
    torch.autograd.grad(loss, leaf, retain_graph=True)
    loss.backward(inputs=[leaf], retain_graph=True)
    loss.backward()
    assert answers == [True, False, False]


def test_a_module_is_converted_through_one_method():
    module, functions = nn.Linear(1, 1), []
    setattr(module, torch_private.MODULE_CONVERSION, functions.append)
    module.double()
    assert functions[0](module.weight).dtype == torch.float64 != module.weight.dtype


def test_batch_norm_layers():
    assert all(issubclass(kind, torch_private.BatchNorm) for kind in (nn.SyncBatchNorm, nn.LazyBatchNorm1d))
    assert not issubclass(nn.InstanceNorm1d, torch_private.BatchNorm)
    with pytest.raises(ValueError, match="4D"):
        torch_private.check_batch_norm_input(nn.BatchNorm2d(2), torch.ones(2, 2))


def test_exporting_is_told_from_compiling():
    class Adds(nn.Module):
        def forward(self, x):
            return x + torch_private.is_exporting()

    zero = torch.zeros(1)
    assert torch.compile(Adds(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Adds(), (zero,)).module()(zero) == 1


def test_the_function_that_a_pickle_names_for_a_tensor():
    function = torch.ones(2).__reduce_ex__(2)[0]
    assert (function.__module__, function.__name__) == torch_private.TENSOR_IN_PICKLE


def test_every_name_is_tested_here():
    tested = {node.attr for node in ast.walk(ast.parse(Path(__file__).read_text())) if isinstance(node, ast.Attribute)}
    defined = re.findall(r"^(?:def |class |    def )?([a-zA-Z]\w*)(?:\(| = )", PRIVATE_FILE.read_text(), re.MULTILINE)
    assert not set(defined) - tested


def private_names(source):
    """Each name with a leading underscore in the source, as its node, the name, and what it is looked up in."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            found = [(node.attr, ast.unparse(node.value))]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".") for alias in node.names]
            found = [(part, path[0]) for path in paths for part in path]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found = [(node.value, "")]
        elif isinstance(node, ast.keyword) and node.arg:
            found = [(node.arg, "")]
        else:
            continue
        for name, owner in found:
            if re.fullmatch(r"_\w+", name) and not is_documented(name):
                yield node, name, owner


def is_documented(name):
    """Python's special names, which are one word or belong to every object, and torch's protocols for subclasses."""
    is_pythons = re.fullmatch(r"__[a-z]+__", name) or hasattr(object, name)
    return is_pythons or name in ("__torch_function__", "__torch_dispatch__")


@functools.cache
def private_names_of_torch():
    """Those of the objects that fabric handles, and those that it is known to need."""
    optimizer = torch.optim.SGD([torch.ones(1)])
    objects = [torch.Tensor, DTensor, nn.Module(), optimizer, DataLoader([]), torch.amp.GradScaler("cpu")]
    objects += [nn.parallel.DistributedDataParallel, FSDPModule, dist.DeviceMesh, dist.ProcessGroup]
    names = {name for value in objects for name in dir(value) if not name.startswith("__")}
    return names | {name for _, name, _ in private_names(PRIVATE_FILE.read_text())}


def uses_of_private_torch(source):
    """The line and name of each use."""
    for node, name, owner in private_names(source):
        package = owner.partition(".")[0]
        is_ours = owner in ("self", "cls", "fabric")
        if package in ("torch", "dist", "nn", "F", "Tensor") or (name in private_names_of_torch() and not is_ours):
            yield node.lineno, name


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "torch.cuda._sleep(1)",
        "module._forward_hooks.clear()",
        "getattr(tensor, '_local_tensor', None)",
        "tensor.__tensor_flatten__()",
        "vars(loader).update(_iterator=None)",
    ],
)
def test_the_guard_sees(line):
    assert list(uses_of_private_torch(line))


def test_no_other_file_uses_a_private_name_of_torch():
    files = [file for file in sorted((ROOT / "fabric").rglob("*.py")) if file.name != PRIVATE_FILE.name]
    uses = [f"{file}:{line}: {name}" for file in files for line, name in uses_of_private_torch(file.read_text())]
    assert files and not uses, f"Move these to {PRIVATE_FILE.name}: {uses}"
