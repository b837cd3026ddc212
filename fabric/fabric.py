"""`Fabric`, the one object that a training script uses.

Each method checks its arguments and hands the work to the package that owns it. Most of this file is the documentation
of those methods, whose examples are run by the tests.
"""

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from fabric import _job
from fabric._checkpoint.checkpointer import Checkpointer
from fabric._checkpoint.save.divergence import diverged_parameters
from fabric._comm.join.group import ranks_have_roles
from fabric._core.config.lazy_names import import_on_first_use
from fabric._core.config.lightning_hints import FABRIC_ATTRIBUTES, with_hints
from fabric._core.config.settings import PrecisionName, as_list, refuse_arguments
from fabric._core.process import interrupts
from fabric._core.process.seeds import seed_everything
from fabric._core.tensors import tree
from fabric._data.loader import FabricLoader
from fabric._data.setup import LoaderSetup, check_loader
from fabric._parallel.placement import keep_tied
from fabric._resolve import resolve
from fabric._step.engine import GradientEngine
from fabric._step.module import no_sync, record_of
from fabric._step.optimizer import stepper_of
from fabric._step.setup import Setup
from fabric._step.stepper import Stepper
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError, UsageError
from fabric.plugins.precision.precision import Precision
from fabric.strategies.strategy import COPY_FABRICS, Strategy
from fabric.wrappers import is_wrapped

if TYPE_CHECKING:
    from fabric._checkpoint.numbered.run import NumberedRun
    from fabric._huggingface.load import LoadResult
    from fabric._report.report import Report
    from fabric.connector import _is_using_cli as _is_using_cli
    from fabric.loggers import LogQueue
    from fabric.plugins.environments.cluster_environment import ClusterEnvironment

T = TypeVar("T")
K = TypeVar("K")
M = TypeVar("M", bound=nn.Module)
O1 = TypeVar("O1", bound=Optimizer)
O2 = TypeVar("O2", bound=Optimizer)
Scalar = TypeVar("Scalar", bound=float | str)
Concatenated = TypeVar("Concatenated", bound=Tensor | list[Any])
Tensors = TypeVar("Tensors", bound=tuple[Tensor, ...])
PathLike = str | os.PathLike[str]


@with_hints(FABRIC_ATTRIBUTES)
class Fabric:
    """Makes your own training loop run on any device, in one process or many.

    Args:
        accelerator: `"auto"`, `"cpu"`, `"cuda"` (`"gpu"`), `"mps"`, `"tpu"`, `"xla"`, the name of any other
            `torch.accelerator` device, such as `"xpu"` or `"npu"`, or an `Accelerator`.
        strategy: How the model is divided among ranks: a name such as `"ddp"`, `"ddp_sharded"` or `"fsdp"`, the
            sizes of a mesh such as `"shard=2,tensor=2"`, or a `Strategy`. `"auto"` is DDP if there are several ranks.
        devices: The devices to use on each machine: a count, a list of indices, or `-1` or `"auto"` for all. On the
            CPU, the number of processes.
        num_nodes: The number of machines. By default the launcher's number, or else 1.
        precision: `"32-true"` (the default), `"64-true"`, `"bf16-mixed"`, `"16-mixed"`, `"bf16-true"`, `"16-true"`
            or `"fp8-mixed"`.
        plugins: A `Precision`, such as a `BitsandbytesPrecision`, in place of `precision`; a `ClusterEnvironment`; or a
            list of both.
        callbacks: Any objects. `call` runs their methods by name.
        loggers: Where `log` writes: any objects that have `log_metrics`.

    Example:
        ```python
        fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
        fabric.launch()
        ```
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: int | str | Sequence[int] = "auto",
        num_nodes: int | None = None,
        precision: PrecisionName | None = None,
        plugins: "Precision | ClusterEnvironment | Sequence[Precision | ClusterEnvironment] | None" = None,
        callbacks: Any = None,
        loggers: Any = None,
    ) -> None:
        self._strategy = resolve(accelerator, strategy, devices, num_nodes, precision, plugins)
        self._callbacks = as_list(callbacks)
        self._has_shared_log_folders = False
        if loggers is not None:
            self._loggers = loggers
        if _job.starts_at_once() and not _job.spawns(self._strategy):
            self.launch()

    @property
    def strategy(self) -> Strategy:
        """How the model is divided among ranks."""
        return self._strategy

    @property
    def accelerator(self) -> Accelerator:
        """The kind of device."""
        return self._strategy.accelerator

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self._strategy.root_device

    @property
    def global_rank(self) -> int:
        """This process's index in the job."""
        return self._strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's index on its machine."""
        return self._strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's index in the job."""
        return self._strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self._strategy.world_size

    @property
    def data_rank(self) -> int:
        """Which part of each global batch this rank takes. Tensor and context partners have the same."""
        return self._strategy.data_rank

    @property
    def data_world_size(self) -> int:
        """Into how many parts each global batch is split."""
        return self._strategy.data_world_size

    @property
    def data_group(self) -> Any:
        """A `group` for collectives, with one rank for each part of the batch. None where torch has no group."""
        return self._strategy.data_group

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self._strategy.is_global_zero

    @property
    def loggers(self) -> list[Any]:
        """All the loggers."""
        return self._log_queue.loggers

    @property
    def logger(self) -> Any:
        """The first logger."""
        if not self.loggers:
            raise ConfigError("This Fabric has no logger. Pass one: Fabric(loggers=CSVLogger('logs')).")
        return self.loggers[0]

    # Lightning's private names, which programs use

    @property
    def _accelerator(self) -> Accelerator:
        return self.accelerator

    @property
    def _precision(self) -> Precision:
        return self._strategy.precision

    @property
    def _launched(self) -> bool:
        return self._strategy.started

    @property
    def _loggers(self) -> list[Any]:
        return self.loggers

    @_loggers.setter
    def _loggers(self, loggers: Any) -> None:
        self._log_queue.replace_loggers(as_list(loggers))

    # Copying

    def __copy__(self) -> "Fabric":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fabric":
        """A process is one rank, so the copy of an object that holds a Fabric shares it."""
        if id(COPY_FABRICS) not in memo:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Once the job has started, a pickle describes this rank, and has no callbacks, loggers or connections."""
        if not self._strategy.started:
            return super().__reduce_ex__(protocol)
        fields = {name: value for name, value in vars(self).items() if name not in vars(Fabric)}  # no cached property
        if self.loggers:
            fields["_log_queue"] = self._log_queue.without_loggers()
        return object.__new__, (type(self),), fields | {"_callbacks": []}

    # Launching

    def launch(self, function: Callable[..., T] | None = None, *args: Any, **kwargs: Any) -> T | None:
        """Start the other ranks, or join the job that a launcher has started.

        Args:
            function: Called as `function(fabric, *args, **kwargs)` on each rank. The spawn and fork strategies
                require it. They return rank 0's result, and copy rank 0's final weights into any module that you
                passed as an argument.

        Example:
            ```python
            def train(fabric, steps):
                fabric.print(f"{steps} steps on {fabric.world_size} ranks")

            Fabric().launch(train, steps=100)
            ```
        """
        if function is not None and not callable(function):
            raise ConfigError(f"launch() takes a function, but got {function!r}. Pass the function itself, uncalled.")
        if _job.spawns(self._strategy):
            if function is None:
                raise ConfigError(
                    f"This strategy starts ranks by {self._strategy.start_method}, and so needs their code as a "
                    "function. Write `def train(fabric): ...` and call fabric.launch(train)."
                )
            if self._uses_log_queue:
                self._log_queue.before_spawn()
            return _job.spawn(self._strategy, self._run, (function, *args), kwargs)
        _job.start_here(self._strategy)
        if function is None:
            return self._run(None)
        from fabric._launch.supervise import stop_request

        with stop_request.until_end(self, has_other_ranks=self.world_size > 1):
            return self._run(function, *args, **kwargs)

    def _run(self, function: Callable[..., T] | None, /, *args: Any, **kwargs: Any) -> T | None:
        self._share_log_folders()
        try:
            return None if function is None else function(self, *args, **kwargs)
        except Exception as error:
            from fabric._core.tensors.shard_errors import advice_for

            if advice := advice_for(error):
                raise UsageError(f"{advice}\ntorch's error was: {error}") from error
            raise

    def _share_log_folders(self) -> None:
        # A spawned loader worker has not started. With roles, the other ranks' Fabrics may have no loggers.
        if self._has_shared_log_folders or not self._strategy.started or ranks_have_roles():
            return
        self._has_shared_log_folders = True
        if self.world_size > 1 and (rank_zero := sys.modules.get("lightning_utilities.core.rank_zero")):
            rank_zero.rank_zero_only.rank = self.global_rank  # how Lightning's loggers learn the rank
        if self._uses_log_queue:
            self._log_queue.start()

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. All ranks must call this, and all get the same answer.

        From the first call until the job ends, those signals do not end the process, so the loop can save and exit.
        The program's own handlers for them are still called.

        Example:
            ```python
            for batch in loader:
                if fabric.should_stop():
                    fabric.save("last.ckpt", state)
                    break
            ```
        """
        from fabric._launch.supervise import stop_request

        stops = self._strategy.comm.any("should_stop", stop_request.is_requested(self))
        if stops:
            stop_request.note_stop()
        return stops

    # Setting up

    @cached_property
    def _setup(self) -> Setup:
        self._strategy.start()
        self._share_log_folders()
        return Setup(self._strategy.for_models())

    @cached_property
    def _engine(self) -> GradientEngine:
        return self._setup.engine

    @cached_property
    def _loader_setup(self) -> LoaderSetup:
        engine = self._engine
        return LoaderSetup(engine.strategy, engine)

    @cached_property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer(self._engine, self._loader_setup)

    @cached_property
    def _checkpointer_of_all_ranks(self) -> Checkpointer:
        engine = GradientEngine(self._strategy)
        return Checkpointer(engine, LoaderSetup(self._strategy, engine))

    def _checkpointer_for(self, state: Any) -> Checkpointer:
        """Where only some ranks train, they alone save and load what was set up. Any other state is all ranks'."""
        if self._strategy.trains_on_all_ranks or any(is_wrapped(leaf) for _, leaf in tree.leaves(state)):
            return self._checkpointer
        return self._checkpointer_of_all_ranks

    @cached_property
    def _numbered_runs(self) -> dict[Checkpointer, "NumberedRun"]:
        return {}

    def _numbered_run_for(self, state: Any) -> "NumberedRun":
        from fabric._checkpoint.numbered.run import NumberedRun

        checkpointer = self._checkpointer_for(state)
        return self._numbered_runs.setdefault(checkpointer, NumberedRun(checkpointer))

    @overload
    def setup(self, module: M, /, *, move_to_device: bool = True, sync_batchnorm: bool = True) -> M: ...
    @overload
    def setup(
        self, module: M, first: O1, /, *, move_to_device: bool = True, sync_batchnorm: bool = True
    ) -> tuple[M, O1]: ...
    @overload
    def setup(
        self, module: M, first: O1, second: O2, /, *, move_to_device: bool = True, sync_batchnorm: bool = True
    ) -> tuple[M, O1, O2]: ...
    @overload
    def setup(
        self, module: M, first: O1, /, *, scheduler: T, move_to_device: bool = True, sync_batchnorm: bool = True
    ) -> tuple[M, O1, T]: ...
    @overload
    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        sync_batchnorm: bool = True,
    ) -> Any: ...
    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        sync_batchnorm: bool = True,
        **unknown: Any,
    ) -> Any:
        """Set up a model and its optimizers. All ranks start from rank 0's weights.

        Args:
            module: The model, which may be compiled. It may be set up again, as for a second stage of training.
            *optimizers: Its optimizers.
            scheduler: Returned as it is: a scheduler needs no set-up.
            move_to_device: Move the model to this rank's device.
            sync_batchnorm: In training mode, batch norm uses the global batch, so all ranks must run it together. With
                False, each rank uses its own samples.
            **unknown: Any other argument is an error, which says what to use instead.

        Returns:
            The model if nothing else was given, and otherwise the tuple `(model, *optimizers, scheduler)`. To a
            type checker, the model keeps its class.

        Example:
            ```python
            model = torch.nn.Linear(4, 1)
            model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
            ```
        """
        unknown.pop("_reapply_compile", None)  # Lightning's. A compiled model always stays compiled
        refuse_arguments("setup", unknown, {})
        for optimizer in optimizers:
            self._setup.check_optimizer(optimizer)
        self._setup.check_module(module)
        model = self._setup.module(module, move_to_device, sync_batchnorm)
        is_lightning_module = hasattr(model.module, "_fabric")  # a LightningModule has hooks, and logs through this
        if is_lightning_module and model.module not in self._callbacks:
            self._callbacks.append(model.module)
        rest = [self._setup_optimizer(optimizer) for optimizer in optimizers]
        if is_lightning_module:
            model.module._fabric, model.module._fabric_optimizers = self, list(rest)
        if scheduler is not None:
            rest.append(scheduler)
        self.call("on_after_setup", fabric=self, module=model)
        return (model, *rest) if rest else model

    def setup_module(self, module: M, move_to_device: bool = True, *, sync_batchnorm: bool = True, **unknown: Any) -> M:
        """Set up a model alone: for inference, or before its optimizer exists.

        Example:
            ```python
            teacher = fabric.setup_module(torch.nn.Linear(4, 1))
            ```
        """
        return self.setup(module, move_to_device=move_to_device, sync_batchnorm=sync_batchnorm, **unknown)

    @overload
    def setup_optimizers(self, first: O1, /) -> O1: ...
    @overload
    def setup_optimizers(self, first: O1, second: O2, /) -> tuple[O1, O2]: ...
    @overload
    def setup_optimizers(self, *optimizers: Optimizer) -> Any: ...
    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Set up optimizers. Returns one, or a tuple of several.

        Example:
            ```python
            model = fabric.setup_module(torch.nn.Linear(4, 1))
            optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
            ```
        """
        return _one_or_all("setup_optimizers", [self._setup_optimizer(optimizer) for optimizer in optimizers], tuple)

    def _setup_optimizer(self, optimizer: Optimizer) -> Any:
        self._setup.check_optimizer(optimizer)
        after = partial(self.call, "on_after_optimizer_step", strategy=self._strategy, optimizer=optimizer)
        return self._setup.optimizer(optimizer, after if self._callbacks else None)

    @overload
    def setup_dataloaders(self, first: DataLoader[Any], /, **options: bool | None) -> FabricLoader: ...
    @overload
    def setup_dataloaders(self, *loaders: DataLoader[Any], **options: bool | None) -> list[FabricLoader]: ...
    def setup_dataloaders(  # type: ignore[misc]
        self,
        *loaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        exact: bool | None = None,
        split_stream: bool = False,
    ) -> FabricLoader | list[FabricLoader]:
        """Set up loaders, so that N ranks with batch B see the batches of one process with batch N·B.

        Args:
            *loaders: Any `DataLoader`s. Returns one, or a list of several.
            use_distributed_sampler: Give each rank a shard of each batch. With False, each rank reads its whole loader.
            move_to_device: Move each batch to this rank's device.
            exact: By default each sample counts once, and the ranks' last batches may differ in size. False pads them
                to one size with repeats. True adds no repeat even if a rank must then end a step early.
            split_stream: Give each rank every N-th batch of an `IterableDataset`. By default each rank reads all of it.

        Example:
            ```python
            train, test = fabric.setup_dataloaders(DataLoader(train_set, shuffle=True), DataLoader(test_set))
            ```
        """
        for loader in loaders:
            check_loader(loader)
        options = {"split": use_distributed_sampler, "move": move_to_device, "split_stream": split_stream}
        done = [self._loader_setup.set_up(loader, exact=exact, **options) for loader in loaders]
        return _one_or_all("setup_dataloaders", done, list)

    def setup_dataloader(
        self,
        loader: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        exact: bool | None = None,
        split_stream: bool = False,
    ) -> FabricLoader:
        """`setup_dataloaders` for one loader.

        Example:
            ```python
            test = fabric.setup_dataloader(DataLoader(test_set, batch_size=64))
            ```
        """
        options = {"move_to_device": move_to_device, "exact": exact, "split_stream": split_stream}
        return self.setup_dataloaders(loader, use_distributed_sampler=use_distributed_sampler, **options)

    def to_device(self, obj: T) -> T:
        """Move a module, a tensor, or a nested collection of them to this rank's device.

        Example:
            ```python
            batch = fabric.to_device({"tokens": torch.arange(8), "name": "first"})
            ```
        """
        if not isinstance(obj, nn.Module):
            return tree.move(obj, self.device)
        with keep_tied(obj):
            return tree.move(obj, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """A context in which code outside `forward`, such as a loss, runs in the chosen precision.

        Example:
            ```python
            with fabric.autocast():
                loss = torch.nn.functional.mse_loss(model(x), y)
            ```
        """
        return self._strategy.precision.forward_context()

    @contextmanager
    def init_tensor(self) -> Iterator[None]:
        """A context in which new tensors are made on the device. Under a `-true` precision, they get its dtype.

        Example:
            ```python
            with fabric.init_tensor():
                noise = torch.randn(8, 4)
            ```
        """
        with self._strategy.precision.tensor_init_context(), self.device:
            yield

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """A context for building a model directly on the device. Under a `-true` precision, it gets that dtype.

        Under a strategy that shards the model, or a `BitsandbytesPrecision`, it is built on the CPU instead, and set-up
        moves the shards or the quantized layers.

        Args:
            empty_init: Under a strategy that shards the model, give its parameters no memory, and record how they
                are initialised. Set-up then gives each rank its shards of those values, or of the weights that were
                loaded. Other strategies build the model as usual.

        Example:
            ```python
            with fabric.init_module(empty_init=True):
                model = torch.nn.Linear(4, 1)
            model = fabric.setup(model)
            ```
        """
        if self._strategy.shards_model and empty_init:
            from fabric._setup.deferred import deferring

            device_context: Any = deferring()
        elif self._strategy.shards_model or self._strategy.precision.shrinks_model:
            device_context = nullcontext()  # the model may not fit on the device yet, so it stays on the CPU
        else:
            device_context = self.device
        with self._strategy.precision.module_init_context(), device_context:
            yield

    # The step

    def backward(
        self, tensor: Tensor, *args: Any, model: Any = None, weight: float | Tensor | None = None, **kwargs: Any
    ) -> None:
        """Use in place of `tensor.backward()`. Outside `no_backward_sync`, `.grad` is then that of the global batch.

        Args:
            tensor: The loss.
            *args: Passed on to `Tensor.backward`, as are `**kwargs`.
            model: Not needed; accepted because Lightning scripts pass it.
            weight: The number of items, such as tokens, that the loss averages over. The step then uses the weighted
                mean of the gradients of all ranks and all micro-batches, which is the gradient of one large batch.

        Example:
            ```python
            loss = torch.nn.functional.mse_loss(model(x), y)
            fabric.backward(loss, weight=len(x))
            optimizer.step()
            ```
        """
        if torch.compiler.is_compiling():  # which cannot trace a hold
            self._backward(tensor, weight, args, kwargs)
            return
        with interrupts.during_backward:
            self._backward(tensor, weight, args, kwargs)

    def _backward(self, tensor: Tensor, weight: float | Tensor | None, args: Any, kwargs: Any) -> None:
        engine = self._engine
        if weight is None and engine.fast_path:
            engine.backwards += 1
            tensor.backward(*args, **kwargs)
        else:
            engine.backward(tensor, weight, args, kwargs)

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
        """A context for the forward and backward of a micro-batch, in which gradients are not reduced across ranks.

        Under FSDP they are still reduced, unless the strategy has `accumulate_unsharded=True`.

        Example:
            ```python
            for number, (x, y) in enumerate(loader, 1):
                accumulating = number % 4 != 0
                with fabric.no_backward_sync(model, enabled=accumulating):
                    fabric.backward(torch.nn.functional.mse_loss(model(x), y), weight=len(x))
                if not accumulating:
                    optimizer.step()
                    optimizer.zero_grad()
            ```
        """
        record = record_of(module, "no_backward_sync")
        return no_sync(record) if enabled else nullcontext()

    def context_parallel(self, data: T, dim: int = 1) -> AbstractContextManager[T]:
        """A context for a forward and its backward pass, in which the mesh's `context` ranks share each sequence.

        It gives this rank's part of each tensor in `data`, and attention in it covers the whole sequence. Where there
        is no such axis, it gives `data` itself.

        Args:
            data: Tensors in any nesting, such as tokens, their positions, and labels that are shifted already.
            dim: The dimension of the sequence.

        Example:
            ```python
            with fabric.context_parallel((x, y), dim=0) as (x_part, y_part):
                fabric.backward(torch.nn.functional.mse_loss(model(x_part), y_part), weight=len(y_part))
            ```
        """
        self._strategy.start()
        return self._strategy.context_parallel(data, dim)

    def full_parameters(self, module: nn.Module) -> AbstractContextManager[None]:
        """A context in which a model, or a part of one, has whole parameters on every rank. Every rank must enter it.

        They are plain tensors, and forwards gather nothing. When the block ends, all ranks take the values that
        rank 0 has. A loss may be computed in the block, but under a strategy that shards the model, `backward`,
        `zero_grad` and `step` come outside it.

        Example:
            ```python
            with fabric.full_parameters(model), torch.no_grad():
                for parameter in model.parameters():
                    parameter[0] = 0
            ```
        """
        from fabric._step.full_parameters import full_parameters

        return full_parameters(module, self._engine.registry.grad_syncs, self._strategy.for_models().mesh)

    def shared_rng(self) -> AbstractContextManager[None]:
        """A context in which all ranks draw the same numbers from torch, NumPy and Python. Every rank must enter it.

        It is needed where ranks draw their own: in a loop over a set-up loader, and in a set-up model's forward.

        Example:
            ```python
            with fabric.shared_rng():
                trains_discriminator = torch.rand(()) < 0.5
            ```
        """
        return self._strategy.rank_random.shared()

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer],
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool | None = None,
    ) -> Tensor:
        """Clip the optimizer's gradients, however they are sharded. Any that are not final yet are made so first.

        Args:
            module: The model.
            optimizer: The set-up optimizer, or a list of several, whose gradients then have one joint norm. Gradients
                of the model that none of them holds are neither counted nor clipped.
            clip_val: Limit each value to plus or minus this. 0 clips nothing.
            max_norm: Limit the norm to this. 0 clips nothing.
            norm_type: The order of the norm, or `inf`.
            error_if_nonfinite: What to do if the norm is NaN or infinite. True raises `NonFiniteError` at once, which
                makes the host wait for the device. False never raises. The default, None, depends on the precision.
                In fp16 the optimizer's step is skipped, as after any overflow. In other precisions the error is
                raised without waiting for the device, so on a GPU it may come in a later step.

        Returns:
            The norm of all the gradients before clipping, over all shards.

        Example:
            ```python
            fabric.backward(torch.nn.functional.mse_loss(model(x), y))
            norm = fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            ```
        """
        limit = max_norm if clip_val is None else clip_val
        if (clip_val is None) == (max_norm is None) or not isinstance(limit, Real) or not float(limit) >= 0:
            raise ConfigError(f"Got clip_val={clip_val!r} and max_norm={max_norm!r}. Give one of them, as 0 or more.")
        if not float(norm_type) > 0:
            raise ConfigError(f"norm_type={norm_type!r} is not valid. Give a positive number, or inf.")
        is_several = isinstance(optimizer, Iterable) and not isinstance(optimizer, Optimizer | Mapping)
        optimizers: Any = optimizer if is_several else [optimizer]
        steppers = [stepper_of(one, "clip_gradients") for one in optimizers]
        if not steppers:
            raise ConfigError(f"optimizer={optimizer!r} holds no optimizer. Give at least one.")
        return Stepper.clip(steppers, clip_val, max_norm, float(norm_type), error_if_nonfinite)

    def diverged_parameters(self, module: nn.Module) -> list[str]:
        """The names of the parameters whose replicas are not bit-identical. All ranks must call this.

        Each save raises if there are any. Under SlowMo, whose replicas differ by design, the list is empty.

        Example:
            ```python
            assert fabric.diverged_parameters(model) == []
            ```
        """
        return diverged_parameters(module, self._strategy.for_models())

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        """Wait for this rank's device to finish its work, and then for all ranks. `name` has no effect.

        Example:
            ```python
            if fabric.is_global_zero:
                Path("vocabulary.txt").write_text("a b c")
            fabric.barrier()
            words = Path("vocabulary.txt").read_text().split()
            ```
        """
        self._strategy.barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s value: any picklable object. Its tensors arrive on this rank's device.

        Example:
            ```python
            started = fabric.broadcast(time.time())  # rank 0's time, on every rank
            ```
        """
        return self._strategy.broadcast(obj, src)

    @overload
    def all_reduce(
        self, data: Tensor | float, group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False
    ) -> Tensor: ...
    @overload
    def all_reduce(
        self, data: Mapping[K, Tensor | float], group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False
    ) -> dict[K, Tensor]: ...
    @overload
    def all_reduce(
        self, data: list[int] | list[float], group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False
    ) -> list[Tensor]: ...
    @overload
    def all_reduce(
        self, data: tuple[float, ...], group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False
    ) -> tuple[Tensor, ...]: ...
    @overload
    def all_reduce(self, data: T, group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False) -> T: ...
    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean", *, sync_grads: bool = False) -> Any:
        """Combine the ranks' tensors and numbers, in any nesting. Dict entries are matched by key.

        The result is also written into each input tensor, unless that requires grad or its dtype cannot hold it.

        Args:
            data: Tensors and numbers. The numbers come back as tensors, a Python float in fp64.
            group: A torch.distributed process group. By default all ranks, of which tensor partners count once in a
                sum or a product.
            reduce_op: `"sum"`, `"mean"` (`"avg"`), `"min"`, `"max"`, `"product"`, or a `ReduceOp`.
            sync_grads: Let gradients flow back through a sum or mean, so that a loss may use a statistic of the
                global batch. No input is then changed. If one rank's loss uses the result, every rank's must.

        Example:
            ```python
            totals = fabric.all_reduce({"right": 30, "seen": 32}, reduce_op="sum")
            accuracy = totals["right"] / totals["seen"]
            ```
        """
        if sync_grads:  # a subclass's `all_reduce` may have Lightning's signature
            return self._strategy.all_reduce(data, group, reduce_op, sync_grads=True)
        return self._strategy.all_reduce(data, group, reduce_op)

    @overload
    def all_gather(self, data: Tensor | float, group: Any = None, sync_grads: bool = False) -> Tensor: ...
    @overload
    def all_gather(
        self, data: Mapping[K, Tensor | float], group: Any = None, sync_grads: bool = False
    ) -> dict[K, Tensor]: ...
    @overload
    def all_gather(
        self, data: list[int] | list[float], group: Any = None, sync_grads: bool = False
    ) -> list[Tensor]: ...
    @overload
    def all_gather(
        self, data: tuple[float, ...], group: Any = None, sync_grads: bool = False
    ) -> tuple[Tensor, ...]: ...
    @overload
    def all_gather(self, data: T, group: Any = None, sync_grads: bool = False) -> T: ...
    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack the ranks' tensors on a new first axis. In one process there is no new axis; see `gather`.

        Args:
            data: Tensors and numbers in any nesting, of equal shapes on all ranks.
            group: A torch.distributed process group. By default all ranks.
            sync_grads: Let gradients flow back: each rank's input gets the sum of all ranks' gradients for it.

        Example:
            ```python
            features = fabric.all_gather(torch.ones(8, 4))  # shape (2, 8, 4) on two ranks
            ```
        """
        return self._strategy.all_gather(data, group, sync_grads)

    @overload
    def gather(self, data: Tensor, group: Any = None, *, pad_value: float | None = None) -> Tensor: ...
    @overload
    def gather(self, data: list[T], group: Any = None, *, pad_value: float | None = None) -> list[T]: ...
    @overload
    def gather(self, data: Scalar, group: Any = None, *, pad_value: float | None = None) -> list[Scalar]: ...
    @overload
    def gather(
        self, data: dict[K, Concatenated], group: Any = None, *, pad_value: float | None = None
    ) -> dict[K, Concatenated]: ...
    @overload
    def gather(self, data: Tensors, group: Any = None, *, pad_value: float | None = None) -> Tensors: ...
    @overload
    def gather(self, data: object, group: Any = None, *, pad_value: float | None = None) -> Any: ...
    def gather(self, data: Any, group: Any = None, *, pad_value: float | None = None) -> Any:
        """Concatenate the ranks' values in rank order. The result has the same form for any number of ranks.

        Tensors are concatenated along axis 0, whose length may differ by rank, and so are lists. Dicts, tuples and
        dataclasses are gathered entry by entry. Any other object becomes a list with one item per rank.

        As with `torch.cat`, gradients flow through it, and the result keeps its inputs' graph. If one rank's loss uses
        the result, every rank's must.

        Args:
            data: This rank's value.
            group: A torch.distributed process group. By default all ranks, of which tensor partners count once.
            pad_value: Lets tensors differ in their other axes too, which are padded at the end with this value.

        Example:
            ```python
            ids = fabric.gather(torch.arange(3 + fabric.global_rank))  # shape (7,) on two ranks
            ```
        """
        return self._strategy.gather(data, group, pad_value)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """A context that rank 0 runs first. The other ranks wait, with no timeout, and then run it too.

        Args:
            local: Let the first rank of each machine go first, as a download to a local disk needs.

        Example:
            ```python
            with fabric.rank_zero_first():
                if not Path("cache.pt").exists():
                    torch.save(torch.randn(100, 4), "cache.pt")
            data = torch.load("cache.pt")
            ```
        """
        from fabric._comm import control_flow

        return control_flow.run_first(self._strategy.comm, (self.local_rank if local else self.global_rank) == 0)

    def in_step(self, iterable: Iterable[T]) -> Iterator[T]:
        """Iterate until any rank runs out of items, so that all ranks take the same number of steps.

        Example:
            ```python
            for item in fabric.in_step(range(3 + fabric.global_rank)):  # three items on every rank
                fabric.all_reduce(item)
            ```
        """
        from fabric._comm import control_flow

        in_step = partial(control_flow.in_step, self._strategy.for_models().comm)
        return iterable._in_step(in_step) if isinstance(iterable, FabricLoader) else in_step(iterable)

    # Checkpoints

    def save(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
        *,
        blocking: bool = True,
    ) -> Future[None] | None:
        """Save a state. All ranks must call this. If the save fails or is killed, the old checkpoint is intact.

        Weights that hold NaN or inf do not replace a checkpoint. They are saved beside it, and the call raises.

        Args:
            path: A path or an fsspec URL. A sharded checkpoint is a folder.
            state: Modules, optimizers, loaders, other objects that have `state_dict`, and plain values, at any depth.
            filter: Maps a key of `state` to a function of (name, value), which returns True for the entries to keep.
                It must keep the parameters that are trained. A strict load accepts the absence of the rest.
            blocking: With False, return a future once the state is copied. A failure is raised by the next save,
                or at exit.

        Example:
            ```python
            fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "step": 100})
            ```
        """
        with self._logs_flushed():
            return self._checkpointer_for(state).save(path, state, filter, blocking)

    def checkpoint(
        self,
        folder: PathLike,
        state: Mapping[str, Any],
        step: int,
        keep: int | None = None,
        *,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
        blocking: bool = True,
    ) -> Future[None] | None:
        """Save a numbered checkpoint in `folder`, for `resume`, and then delete all but the newest `keep`.

        `filter` and `blocking` are those of `save`. The checkpoint records what the filter has left out, such as a
        frozen base model. A strict `resume` accepts that, and leaves those values as they are. A checkpoint whose
        weights hold NaN or inf never causes a finite one to be deleted, and `resume` prefers the finite one.

        Example:
            ```python
            fabric.checkpoint("runs/demo", state, step=100, keep=3)
            fabric.checkpoint("runs/small", state, step=100, filter={"model": lambda name, value: value.requires_grad})
            ```
        """
        with self._logs_flushed():
            return self._numbered_run_for(state).checkpoint(folder, state, step, keep, filter, blocking)

    def load(
        self,
        path: PathLike,
        state: MutableMapping[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = True,
        verify: bool = True,
    ) -> dict[str, Any]:
        """Restore a state in place, whatever strategy and number of ranks saved it. All ranks must call this.

        Args:
            path: A path or an fsspec URL.
            state: The objects to restore. Plain values are replaced in this dict.
            strict: Require every key of `state`, and of its modules, to match.
            weights_only: Refuse pickled objects, which can run code.
            verify: Check the checksums first.

        Returns:
            The entries of the checkpoint that `state` has no key for.

        Example:
            ```python
            state = {"model": model, "step": 0}
            fabric.load("last.ckpt", state)
            print(state["step"])
            ```
        """
        return self._checkpointer_for(state).load(path, state, strict, weights_only is not False, verify)

    def load_raw(
        self,
        path: PathLike,
        obj: nn.Module | Optimizer,
        strict: bool = True,
        *,
        rename: Callable[[str], str | None] | None = None,
        variant: str | None = None,
        weights_only: bool | None = True,
        verify: bool = True,
    ) -> "LoadResult":
        """Load a bare state dict into a module or an optimizer, before or after set-up.

        Args:
            path: A file of `torch.save`, a `.safetensors` file, or a Hugging Face folder or its index. May be a URL.
            obj: The module or optimizer. Tied weights, a base model's prefix and peft's adapters are understood.
            strict: Whether a key that is missing, unexpected or of another shape is an error.
            rename: Gives the model's key for each key of the file, or None to leave that entry out.
            variant: Which of a folder's weights to load, such as `"fp16"` for `model.fp16.safetensors`.
            weights_only: As for `load`.
            verify: As for `load`.

        Returns:
            What was not loaded, as the named tuple `(missing_keys, unexpected_keys, mismatched_keys)`.

        Example:
            ```python
            torch.save(torch.nn.Linear(4, 1).state_dict(), "pretrained.pt")
            fabric.load_raw("pretrained.pt", model)
            ```
        """
        from fabric._huggingface.load import load_raw

        return load_raw(self._checkpointer, path, obj, strict, rename, variant, weights_only is not False, verify)

    def resume(
        self,
        folder: PathLike,
        state: MutableMapping[str, Any],
        strict: bool = True,
        *,
        weights_only: bool = True,
        verify: bool = True,
    ) -> int | None:
        """Load the newest intact checkpoint that `checkpoint` wrote. Returns its step, or None if there is none.

        Example:
            ```python
            state = {"model": model, "optimizer": optimizer, "loader": loader}
            step = fabric.resume("runs/demo", state) or 0
            ```
        """
        return self._numbered_run_for(state).resume(folder, state, strict, weights_only is not False, verify)

    def save_pretrained(
        self, folder: PathLike, model: nn.Module, dtype: torch.dtype | None = None, max_shard_size: int | str = "5GB"
    ) -> None:
        """Export a model as a Hugging Face folder: safetensors files, their index and the model's configuration.

        All ranks must call this. Rank 0 writes, one tensor at a time. Of a peft model, it writes the adapter alone.
        The folder's earlier weights are replaced, and its other files are kept. A model that its library would not load
        as the same model is refused, and saved as the checkpoint `FOLDER.refused`.

        Args:
            folder: A path or an fsspec URL.
            model: Any module, sharded or not.
            dtype: Convert floating-point tensors to this. By default each keeps its own.
            max_shard_size: The most bytes of tensors in one file, as a number or a size such as `"500MB"`.

        Example:
            ```python
            fabric.save_pretrained("export", model, dtype=torch.bfloat16)
            ```
        """
        from fabric._huggingface.export import save_pretrained

        save_pretrained(self._checkpointer, folder, model, dtype, max_shard_size)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """On rank 0, a copy of the model's state dict with unsharded CPU tensors. On other ranks, an empty dict.

        All ranks must call this. Rank 0 needs CPU memory for the whole model.

        Example:
            ```python
            weights = fabric.full_state_dict(model)
            if fabric.is_global_zero:
                torch.save(weights, "weights.pt")
            ```
        """
        from fabric._checkpoint.full_state_dict import full_state_dict

        return full_state_dict(self._checkpointer, model)

    # Reporting

    @cached_property
    def _log_queue(self) -> "LogQueue":
        from fabric.loggers import LogQueue

        return LogQueue(self._strategy)

    @property
    def _uses_log_queue(self) -> bool:
        return "_log_queue" in vars(self)

    def _logs_flushed(self) -> AbstractContextManager[None]:
        return self._log_queue.flushed() if self._uses_log_queue else nullcontext()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first rank of each machine.

        Example:
            ```python
            fabric.print(f"training on {fabric.world_size} ranks")
            ```
        """
        if self.local_rank == 0:
            print(*args, **kwargs)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Give one value to every logger. A tensor on a device is read later, so the host does not wait for it.

        Example:
            ```python
            fabric.log("loss", torch.nn.functional.mse_loss(model(x), y), step=100)
            ```
        """
        self._log_queue.log({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """`log` for several values.

        Example:
            ```python
            fabric.log_dict({"loss": 0.25, "lr": 3e-4}, step=100)
            ```
        """
        self._log_queue.log(metrics, step)

    def report(self) -> "Report":
        """Say where each rank's time has gone since the last call, and what slows the job. All ranks must call this.

        The first call only starts the measuring. Each call waits for the device, so make one every hundred steps or so.

        Example:
            ```python
            fabric.report()
            for step, (x, y) in enumerate(loader, 1):
                fabric.backward(torch.nn.functional.mse_loss(model(x), y))
                if step % 100 == 0:
                    fabric.print(fabric.report())
            ```
        """
        from fabric._report.report import Report
        from fabric._report.usage import gather_usage

        return Report(gather_usage(self._strategy))

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call the method `hook_name` of each callback that has it. Keywords that it does not accept are left out.

        Example:
            ```python
            class Reporter:
                def on_epoch_end(self, epoch):
                    print(f"finished epoch {epoch}")

            Fabric(callbacks=[Reporter()]).call("on_epoch_end", epoch=3)
            ```
        """
        for callback in self._callbacks:
            from fabric._core.config.callbacks import call_hook

            call_hook(callback, hook_name, args, kwargs)

    seed_everything = staticmethod(seed_everything)


def _one_or_all(call: str, results: list[Any], several: Callable[[list[Any]], Any]) -> Any:
    if not results:
        raise ConfigError(f"{call}() got nothing to set up. Give it at least one.")
    return results[0] if len(results) == 1 else several(results)


# After `import fabric as L`, this module is `L.fabric`, which in Lightning is the package.
import_on_first_use(
    __name__,
    {name: f"fabric.{name}" for name in ("accelerators", "loggers", "plugins", "strategies", "utilities", "wrappers")}
    | {"_is_using_cli": "fabric.connector", "__version__": "fabric._version"},
)
