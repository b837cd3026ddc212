"""Lightning Fabric 2.6's names: where each one is, and either what serves it here or what to use instead.

After a change, renew the `.pyi` files with `python -m tests_fabric.lightning.stubs`.
"""

PACKAGES = (
    "fabric",
    "fabric.accelerators",
    "fabric.loggers",
    "fabric.plugins",
    "fabric.strategies",
    "fabric.utilities",
)
"""The modules of `NAMES` that exist as files."""

_PRECISIONS = (
    "BitsandbytesPrecision DeepSpeedPrecision DoublePrecision FSDPPrecision HalfPrecision MixedPrecision Precision "
    "TransformerEnginePrecision XLAPrecision"
)
_VERSION_FLAGS = " ".join(f"_TORCH_GREATER_EQUAL_2_{minor}" for minor in range(7))
_NAMES_BY_PATH = {
    "": "Fabric disable_possible_user_warnings is_wrapped seed_everything",
    "accelerators": (
        "Accelerator CPUAccelerator CUDAAccelerator MPSAccelerator XLAAccelerator find_usable_cuda_devices"
    ),
    "accelerators.accelerator": "Accelerator",
    "accelerators.cpu": "CPUAccelerator",
    "accelerators.cuda": "CUDAAccelerator find_usable_cuda_devices is_cuda_available num_cuda_devices",
    "accelerators.mps": "MPSAccelerator",
    "accelerators.registry": "",
    "accelerators.xla": "XLAAccelerator _XLA_AVAILABLE _XLA_GREATER_EQUAL_2_1",
    "connector": "_PLUGIN_INPUT _PRECISION_INPUT _is_using_cli",
    "fabric": "Fabric _is_using_cli",
    "loggers": "CSVLogger Logger TensorBoardLogger",
    "loggers.csv_logs": "CSVLogger",
    "loggers.logger": "Logger _DummyExperiment rank_zero_experiment",
    "loggers.tensorboard": "TensorBoardLogger _TENSORBOARD_AVAILABLE",
    "plugins": f"{_PRECISIONS} ClusterEnvironment TorchCollective",
    "plugins.collectives": "Collective TorchCollective",
    "plugins.collectives.collective": "CollectibleGroup Collective",
    "plugins.collectives.single_device": "",
    "plugins.collectives.torch_collective": "TorchCollective default_pg_timeout",
    "plugins.environments": "ClusterEnvironment",
    "plugins.environments.cluster_environment": "ClusterEnvironment",
    "plugins.environments.kubeflow": "",
    "plugins.environments.lightning": "find_free_network_port",
    "plugins.environments.lsf": "",
    "plugins.environments.mpi": "",
    "plugins.environments.slurm": "",
    "plugins.environments.torchelastic": "",
    "plugins.environments.xla": "",
    "plugins.io": "",
    "plugins.io.checkpoint_io": "",
    "plugins.io.torch_io": "",
    "plugins.io.xla": "",
    "plugins.precision": _PRECISIONS,
    "plugins.precision.amp": "MixedPrecision",
    "plugins.precision.bitsandbytes": "BitsandbytesPrecision _BITSANDBYTES_AVAILABLE",
    "plugins.precision.deepspeed": "DeepSpeedPrecision",
    "plugins.precision.double": "DoublePrecision",
    "plugins.precision.fsdp": "FSDPPrecision",
    "plugins.precision.half": "HalfPrecision",
    "plugins.precision.precision": "Precision _PRECISION_INPUT",
    "plugins.precision.transformer_engine": "TransformerEnginePrecision",
    "plugins.precision.utils": "",
    "plugins.precision.xla": "XLAPrecision",
    "strategies": (
        "DDPStrategy DeepSpeedStrategy FSDPStrategy ModelParallelStrategy ParallelStrategy SingleDeviceStrategy "
        "STRATEGY_REGISTRY SingleDeviceXLAStrategy Strategy XLAFSDPStrategy XLAStrategy"
    ),
    "strategies.ddp": "DDPStrategy",
    "strategies.deepspeed": "DeepSpeedStrategy",
    "strategies.dp": "",
    "strategies.fsdp": "FSDPStrategy",
    "strategies.launchers": "",
    "strategies.launchers.launcher": "",
    "strategies.launchers.multiprocessing": "",
    "strategies.launchers.subprocess_script": "",
    "strategies.launchers.xla": "",
    "strategies.model_parallel": "ModelParallelStrategy",
    "strategies.parallel": "ParallelStrategy",
    "strategies.registry": "",
    "strategies.single_device": "SingleDeviceStrategy",
    "strategies.single_xla": "SingleDeviceXLAStrategy",
    "strategies.strategy": "Strategy",
    "strategies.xla": "XLAStrategy",
    "strategies.xla_fsdp": "XLAFSDPStrategy",
    "utilities": (
        "AttributeDict LightningEnum Throughput ThroughputMonitor _lazy_load disable_possible_user_warnings "
        "is_shared_filesystem measure_flops move_data_to_device rank_zero_deprecation rank_zero_info rank_zero_only "
        "rank_zero_warn seed_everything suggested_max_num_workers"
    ),
    "utilities.apply_func": "convert_tensors_to_scalars convert_to_tensors move_data_to_device",
    "utilities.cloud_io": "get_filesystem",
    "utilities.data": "AttributeDict has_iterable_dataset has_len sized_len suggested_max_num_workers",
    "utilities.device_dtype_mixin": "",
    "utilities.device_parser": "",
    "utilities.distributed": "ReduceOp _distributed_is_initialized group is_shared_filesystem",
    "utilities.enums": "LightningEnum",
    "utilities.exceptions": "MisconfigurationException",
    "utilities.imports": f"_IS_WINDOWS {_VERSION_FLAGS}",
    "utilities.init": "_materialize_meta_tensors",
    "utilities.load": "_NotYetLoadedTensor _lazy_load _load_distributed_checkpoint _materialize_tensors",
    "utilities.logger": "",
    "utilities.optimizer": "",
    "utilities.rank_zero": (
        "LightningDeprecationWarning WarningCache _get_rank rank_prefixed_message rank_zero_debug "
        "rank_zero_deprecation rank_zero_info rank_zero_only rank_zero_warn"
    ),
    "utilities.registry": "",
    "utilities.seed": "pl_worker_init_function reset_seed seed_everything",
    "utilities.spike": "",
    "utilities.testing": "",
    "utilities.throughput": "Throughput ThroughputMonitor get_available_flops measure_flops",
    "utilities.types": "CollectibleGroup Optimizable ProcessGroup ReduceOp Steppable _DEVICE _PATH",
    "utilities.warnings": "PossibleUserWarning disable_possible_user_warnings",
    "wrappers": "_FabricDataLoader _FabricModule _FabricOptimizer _unwrap_objects is_wrapped",
    "cli": "",
    "utilities.consolidate_checkpoint": "",
}
NAMES = {f"fabric.{path}".rstrip("."): names.split() for path, names in _NAMES_BY_PATH.items()}
"""Each module, with the names that work there."""

# `A=B` is a name that Lightning calls A, and that is B in the module here.
_NAMES_BY_SOURCE = {
    "fabric._core.config": "_PRECISION_INPUT=PrecisionName",
    "fabric._core.seeds": "reset_seed=seed_again seed_everything",
    "fabric._data.loader": "_FabricDataLoader=FabricLoader",
    "fabric._fabric": "Fabric is_wrapped",
    "fabric.plugins.collectives.torch_collective": "Collective=TorchCollective TorchCollective",
    "fabric.utilities.load": (
        "_NotYetLoadedTensor _lazy_load _load_distributed_checkpoint _materialize_meta_tensors _materialize_tensors"
    ),
    "fabric._lightning.precisions": (
        "DeepSpeedPrecision DoublePrecision FSDPPrecision HalfPrecision MixedPrecision TransformerEnginePrecision "
        "XLAPrecision"
    ),
    "fabric._lightning.rank_zero": (
        "LightningDeprecationWarning PossibleUserWarning WarningCache _DummyExperiment _get_rank "
        "disable_possible_user_warnings rank_prefixed_message rank_zero_debug rank_zero_deprecation "
        "rank_zero_experiment"
    ),
    "fabric._lightning.strategies": "DeepSpeedStrategy ParallelStrategy STRATEGY_REGISTRY SingleDeviceXLAStrategy",
    "fabric._lightning.utilities": (
        "_BITSANDBYTES_AVAILABLE _DEVICE _IS_WINDOWS _PATH _PLUGIN_INPUT _XLA_AVAILABLE _is_using_cli _unwrap_objects "
        "convert_tensors_to_scalars convert_to_tensors find_free_network_port find_usable_cuda_devices "
        "get_available_flops get_filesystem has_iterable_dataset has_len is_shared_filesystem pl_worker_init_function "
        "sized_len _TENSORBOARD_AVAILABLE _XLA_GREATER_EQUAL_2_1=_XLA_AVAILABLE "
        + " ".join(f"{flag}=TORCH_IS_RECENT" for flag in _VERSION_FLAGS.split())
    ),
    "fabric._step.module": "_FabricModule=FabricModule",
    "fabric._step.optimizer": "_FabricOptimizer=FabricOptimizer",
    "fabric.accelerators": "Accelerator CPUAccelerator CUDAAccelerator MPSAccelerator XLAAccelerator",
    "fabric.errors": "MisconfigurationException=ConfigError",
    "fabric.loggers": "CSVLogger Logger TensorBoardLogger",
    "fabric.plugins": "BitsandbytesPrecision ClusterEnvironment Precision",
    "fabric.strategies": (
        "DDPStrategy FSDPStrategy ModelParallelStrategy SingleDeviceStrategy Strategy XLAFSDPStrategy XLAStrategy"
    ),
    "fabric.utilities": (
        "AttributeDict Throughput ThroughputMonitor measure_flops move_data_to_device rank_zero_info rank_zero_only "
        "rank_zero_warn suggested_max_num_workers"
    ),
    "lightning_utilities.core.enums": "LightningEnum=StrEnum",
    "torch.cuda": "is_cuda_available=is_available num_cuda_devices=device_count",
    "torch.distributed": (
        "CollectibleGroup=ProcessGroup ProcessGroup ReduceOp _distributed_is_initialized=is_initialized group"
    ),
    "torch.distributed.constants": "default_pg_timeout",
    "torch.optim": "Optimizable=Optimizer Steppable=Optimizer",
}
SOURCES = {
    entry.partition("=")[0]: (source, entry.rpartition("=")[2])
    for source, entries in _NAMES_BY_SOURCE.items()
    for entry in entries.split()
}
"""For each name that works, the module that has it and its name there."""


def _by_name(hints: dict[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


_STAYS = "It belongs to PyTorch Lightning, so keep importing it from `lightning`."

INSTEAD = _by_name(
    {
        "LightningModule": f"{_STAYS} fabric.setup() takes a LightningModule.",
        "Callback LightningDataModule Trainer": _STAYS,
        "pytorch": "PyTorch Lightning stays where it is: keep importing `lightning.pytorch`.",
        "ACCELERATOR_REGISTRY _AcceleratorRegistry call_register_accelerators": (
            "Pass an instance to Fabric(accelerator=...), or the name of any torch.accelerator device."
        ),
        "_StrategyRegistry": "Pass an instance of your strategy to Fabric(strategy=...).",
        "KubeflowEnvironment LSFEnvironment MPIEnvironment SLURMEnvironment TorchElasticEnvironment XLAEnvironment": (
            "Leave it out, since launchers are detected. For one that is not, pass a ClusterEnvironment of your own, "
            "or Lightning's object, in `plugins`."
        ),
        "LightningEnvironment": "Leave it out: fabric.launch() starts the ranks unless a launcher has.",
        "CheckpointIO TorchCheckpointIO XLACheckpointIO _atomic_save": (
            "Use fabric.save() and fabric.load(), which are atomic and take any fsspec URL."
        ),
        "_load": "Use fabric.load(path), which returns the checkpoint and takes any fsspec URL.",
        "DataParallelStrategy": "Use DDPStrategy, which runs one process for each device.",
        "SingleTPUStrategy": "Use Fabric(accelerator='tpu', devices=1).",
        "TPUAccelerator": "Use Fabric(accelerator='tpu').",
        "TPUBf16Precision TPUPrecision XLABf16Precision": "Use Fabric(precision='bf16-true').",
        "SingleDeviceCollective": "Use fabric.all_reduce() and the other collectives, which work in one process too.",
        "DistributedSamplerWrapper": "Give your sampler to the DataLoader: fabric.setup_dataloaders() shards any.",
        "SpikeDetection TrainingSpikeException": (
            "Check the loss in your loop. fabric.clip_gradients() returns the norm, and raises if it is not finite."
        ),
        "main": "Use the command `fabric run`.",
        "_EmptyInit": "Use `with fabric.init_module(empty_init=True):`.",
        "_DeviceDtypeModuleMixin": "Leave it out: a set-up model has `device` and `dtype`.",
        "_optimizer_to_device _optimizers_to_device": "Leave it out: fabric.setup() moves an optimizer's state.",
        "_set_sampler_epoch": "Use loader.set_epoch(epoch).",
        "_plugin_to_compute_dtype": "Use fabric.strategy.precision.dtype.",
        "_all_gather_ddp_if_available _gather_all_tensors": "Use fabric.all_gather() or fabric.gather().",
        "_sync_ddp _sync_ddp_if_available": "Use fabric.all_reduce().",
        "_collect_rng_states _set_rng_states": "Use fabric.save() and fabric.load(), which keep the random state.",
        "_unwrap_compiled": "Use _unwrap_objects(model), or model.module.",
        "_Launcher _MultiProcessingLauncher _SubprocessScriptLauncher _XLALauncher": (
            "Pass start_method to the strategy, and call fabric.launch()."
        ),
    }
)
"""What to use in place of the names that do not work, in whichever module they are asked for."""

STRATEGY_HOOKS = _by_name(
    {
        "save_checkpoint": "Use fabric.save().",
        "load_checkpoint": "Use fabric.load() or fabric.load_raw().",
        "get_module_state_dict": "Use fabric.full_state_dict(model).",
        "load_module_state_dict": "Use model.load_state_dict(), which takes full tensors under every strategy.",
        "get_optimizer_state": "Use fabric.save(), which has all ranks' state.",
        "setup_module setup_module_and_optimizers setup_optimizer": (
            "Use fabric.setup(). A strategy of your own overrides parallelize() and optimizer_step()."
        ),
        "setup_environment": "Use fabric.launch(). A strategy of your own overrides connect().",
        "process_dataloader": "Use fabric.setup_dataloaders().",
        "module_to_device": "Use fabric.to_device(module).",
        "module_init_context module_sharded_context": "Use fabric.init_module().",
        "tensor_init_context": "Use fabric.init_tensor().",
        "backward": "Use fabric.backward().",
        "clip_gradients_norm clip_gradients_value": "Use fabric.clip_gradients().",
        "register_strategies": "Pass an instance of your strategy to Fabric(strategy=...).",
        "teardown": "Leave it out: the job is closed when the process ends.",
    }
)
"""The methods of Lightning's strategies that nothing here has or calls."""

STRATEGY_ATTRIBUTES = _by_name(
    {
        "checkpoint_io": INSTEAD["CheckpointIO"],
        "cluster_environment": "Use fabric.global_rank, local_rank, node_rank and world_size.",
        "launcher _start_method": "Use strategy.start_method, and fabric.launch().",
        "mixed_precision_config": "Use strategy.param_dtype and strategy.reduce_dtype.",
        "_ddp_kwargs _fsdp_kwargs": "Pass those arguments to the strategy's constructor.",
        "_state_dict_type": "Use strategy.sharded_checkpoints.",
    }
)

FABRIC_ATTRIBUTES = {
    "run": "Write `def train(fabric): ...`, and call fabric.launch(train).",
    "sharded_model": "Use `with fabric.init_module():`.",
    "_connector": "Use fabric.strategy, fabric.accelerator and fabric.strategy.precision.",
    "_setup_dataloader": "Use fabric.setup_dataloader().",
}

ACCELERATOR_ATTRIBUTES = _by_name(
    {
        "setup_device": "Use fabric.launch(). An accelerator of your own overrides select().",
        "get_parallel_devices parse_devices": "Use accelerator.devices().",
        "register_accelerators": INSTEAD["ACCELERATOR_REGISTRY"],
        "teardown": STRATEGY_HOOKS["teardown"],
    }
)
