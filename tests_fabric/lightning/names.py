"""Each module of Lightning Fabric's that exists here, with the names of Lightning's that work there."""

_NAMES = {
    "fabric": ("Fabric disable_possible_user_warnings is_wrapped seed_everything"),
    "fabric.accelerators": (
        "Accelerator CPUAccelerator CUDAAccelerator MPSAccelerator XLAAccelerator find_usable_cuda_devices"
    ),
    "fabric.accelerators.accelerator": ("Accelerator"),
    "fabric.accelerators.cpu": ("CPUAccelerator"),
    "fabric.accelerators.cuda": ("CUDAAccelerator find_usable_cuda_devices is_cuda_available num_cuda_devices"),
    "fabric.accelerators.mps": ("MPSAccelerator"),
    "fabric.accelerators.xla": ("XLAAccelerator _XLA_AVAILABLE _XLA_GREATER_EQUAL_2_1"),
    "fabric.connector": ("_PLUGIN_INPUT _PRECISION_INPUT _is_using_cli"),
    "fabric.fabric": ("Fabric _is_using_cli"),
    "fabric.loggers": ("CSVLogger Logger TensorBoardLogger"),
    "fabric.loggers.csv_logs": ("CSVLogger"),
    "fabric.loggers.logger": ("Logger _DummyExperiment rank_zero_experiment"),
    "fabric.loggers.tensorboard": ("TensorBoardLogger _TENSORBOARD_AVAILABLE"),
    "fabric.plugins": (
        "BitsandbytesPrecision DeepSpeedPrecision DoublePrecision FSDPPrecision HalfPrecision MixedPrecision "
        "Precision TransformerEnginePrecision XLAPrecision ClusterEnvironment TorchCollective"
    ),
    "fabric.plugins.collectives": ("Collective TorchCollective"),
    "fabric.plugins.collectives.collective": ("CollectibleGroup Collective"),
    "fabric.plugins.collectives.torch_collective": ("TorchCollective default_pg_timeout"),
    "fabric.plugins.environments": ("ClusterEnvironment"),
    "fabric.plugins.environments.cluster_environment": ("ClusterEnvironment"),
    "fabric.plugins.environments.lightning": ("find_free_network_port"),
    "fabric.plugins.precision": (
        "BitsandbytesPrecision DeepSpeedPrecision DoublePrecision FSDPPrecision HalfPrecision MixedPrecision "
        "Precision TransformerEnginePrecision XLAPrecision"
    ),
    "fabric.plugins.precision.amp": ("MixedPrecision"),
    "fabric.plugins.precision.bitsandbytes": ("BitsandbytesPrecision _BITSANDBYTES_AVAILABLE"),
    "fabric.plugins.precision.deepspeed": ("DeepSpeedPrecision"),
    "fabric.plugins.precision.double": ("DoublePrecision"),
    "fabric.plugins.precision.fsdp": ("FSDPPrecision"),
    "fabric.plugins.precision.half": ("HalfPrecision"),
    "fabric.plugins.precision.precision": ("Precision _PRECISION_INPUT"),
    "fabric.plugins.precision.transformer_engine": ("TransformerEnginePrecision"),
    "fabric.plugins.precision.xla": ("XLAPrecision"),
    "fabric.strategies": (
        "DDPStrategy DeepSpeedStrategy FSDPStrategy ModelParallelStrategy ParallelStrategy "
        "SingleDeviceStrategy STRATEGY_REGISTRY SingleDeviceXLAStrategy Strategy XLAFSDPStrategy XLAStrategy"
    ),
    "fabric.strategies.ddp": ("DDPStrategy"),
    "fabric.strategies.deepspeed": ("DeepSpeedStrategy"),
    "fabric.strategies.fsdp": ("FSDPStrategy"),
    "fabric.strategies.model_parallel": ("ModelParallelStrategy"),
    "fabric.strategies.parallel": ("ParallelStrategy"),
    "fabric.strategies.single_device": ("SingleDeviceStrategy"),
    "fabric.strategies.single_xla": ("SingleDeviceXLAStrategy"),
    "fabric.strategies.strategy": ("Strategy"),
    "fabric.strategies.xla": ("XLAStrategy"),
    "fabric.strategies.xla_fsdp": ("XLAFSDPStrategy"),
    "fabric.utilities": (
        "AttributeDict LightningEnum Throughput ThroughputMonitor _lazy_load disable_possible_user_warnings "
        "is_shared_filesystem measure_flops move_data_to_device rank_zero_deprecation rank_zero_info "
        "rank_zero_only rank_zero_warn seed_everything suggested_max_num_workers"
    ),
    "fabric.utilities.apply_func": ("convert_tensors_to_scalars convert_to_tensors move_data_to_device"),
    "fabric.utilities.cloud_io": ("get_filesystem"),
    "fabric.utilities.data": ("AttributeDict has_iterable_dataset has_len sized_len suggested_max_num_workers"),
    "fabric.utilities.distributed": ("ReduceOp _distributed_is_initialized group is_shared_filesystem"),
    "fabric.utilities.enums": ("LightningEnum"),
    "fabric.utilities.exceptions": ("MisconfigurationException"),
    "fabric.utilities.imports": (
        "_IS_WINDOWS _TORCH_GREATER_EQUAL_2_0 _TORCH_GREATER_EQUAL_2_1 _TORCH_GREATER_EQUAL_2_2 "
        "_TORCH_GREATER_EQUAL_2_3 _TORCH_GREATER_EQUAL_2_4 _TORCH_GREATER_EQUAL_2_5 _TORCH_GREATER_EQUAL_2_6"
    ),
    "fabric.utilities.init": ("_materialize_meta_tensors"),
    "fabric.utilities.load": ("_NotYetLoadedTensor _lazy_load _load_distributed_checkpoint _materialize_tensors"),
    "fabric.utilities.rank_zero": (
        "LightningDeprecationWarning WarningCache _get_rank rank_prefixed_message rank_zero_debug "
        "rank_zero_deprecation rank_zero_info rank_zero_only rank_zero_warn"
    ),
    "fabric.utilities.seed": ("pl_worker_init_function reset_seed seed_everything"),
    "fabric.utilities.throughput": ("Throughput ThroughputMonitor get_available_flops measure_flops"),
    "fabric.utilities.types": (
        "CollectibleGroup LRScheduler Optimizable ProcessGroup ReduceOp Steppable _DEVICE _PATH"
    ),
    "fabric.utilities.warnings": ("PossibleUserWarning disable_possible_user_warnings"),
    "fabric.wrappers": ("_FabricDataLoader _FabricModule _FabricOptimizer _unwrap_objects is_wrapped"),
}
NAMES = {path: names.split() for path, names in _NAMES.items()}
