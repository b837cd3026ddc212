"""Starting ranks where a GPU is in sight.

A process that has used a GPU, or has run a backward with one in sight, cannot fork ranks. So they come from a fork
server that has only imported torch. It shares nothing with the test, and so the scenario travels by pickle, with the
test's environment variables. Local functions and classes are pickled by value here, because a machine that runs the
GPU tests from a bare checkout may not have cloudpickle.
"""

import builtins
import importlib
import io
import marshal
import multiprocessing.forkserver
import os
import pickle
import types
from contextlib import contextmanager
from unittest import mock

import _pytest.assertion.rewrite

_PRELOAD = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.experimental",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",  # the server passes over what is not installed
    "fabric.fabric",
    "tests_fabric.helpers.harness",
    "tests_fabric.helpers.frozen_heap",
]
# transformers imports torchao, which calls torch.cuda.is_available(). Without this variable that rules out a fork.
_FORK_SAFE_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# The globals that pytest's rewritten asserts use. A rank imports the test's module without them.
_ASSERT_GLOBALS = {"@py_builtins": builtins, "@pytest_ar": _pytest.assertion.rewrite}


def start():
    """Start the server, before any test has changed the environment that it inherits."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    with mock.patch.dict(os.environ, {_FORK_SAFE_CHECK: "1"}):
        multiprocessing.forkserver.ensure_running()


@contextmanager
def instead_of_spawn():
    """Make `start_method="spawn"` use the server, which saves seconds of imports, and accept local functions."""
    get_context = multiprocessing.get_context

    def get_server_context(method=None):
        return get_context("forkserver" if method == "spawn" else method)

    with mock.patch("multiprocessing.get_context", get_server_context), mock.patch("pickle.dumps", _dumps):
        yield


def _dumps(obj, protocol=None):
    _ByValuePickler(file := io.BytesIO(), protocol).dump(obj)
    return file.getvalue()


class WithEnvironment:
    """Pickles as `function`, and gives the process that unpickles it this one's environment variables."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)

    def __reduce__(self):
        return _arrive, (dict(os.environ), self.function)


def _arrive(environment, function):
    os.environ.pop(_FORK_SAFE_CHECK, None)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a rank of `fabric run`
    return function


class _ByValuePickler(pickle.Pickler):
    """Makes each local object empty and fills it afterwards, since it may refer to itself."""

    def reducer_override(self, obj):
        if isinstance(obj, types.FunctionType) and "<" in obj.__qualname__:
            names = ("__defaults__", "__kwdefaults__", "__qualname__", "__dict__")
            attributes = {name: getattr(obj, name) for name in names}
            arguments = (marshal.dumps(obj.__code__), obj.__globals__["__name__"], obj.__closure__)
            return _new_function, arguments, attributes, None, None, _set_attributes
        if isinstance(obj, type) and "<locals>" in obj.__qualname__:
            automatic = ("__dict__", "__weakref__", "_abc_impl")
            attributes = {name: value for name, value in vars(obj).items() if name not in automatic}
            return type(obj), (obj.__name__, obj.__bases__, {}), attributes, None, None, _set_attributes
        if isinstance(obj, types.CellType):
            try:
                return _new_cell, (), {"cell_contents": obj.cell_contents}, None, None, _set_attributes
            except ValueError:  # the variable has no value yet
                return _new_cell, ()
        if isinstance(obj, types.ModuleType):
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, staticmethod | classmethod):
            return type(obj), (obj.__func__,)
        if isinstance(obj, property):
            return property, (obj.fget, obj.fset, obj.fdel)
        return NotImplemented


def _new_function(code, module, closure):
    namespace = vars(importlib.import_module(module))
    namespace.update(_ASSERT_GLOBALS)
    return types.FunctionType(marshal.loads(code), namespace, closure=closure)


def _new_cell():
    return types.CellType()


def _set_attributes(obj, attributes):
    for name, value in attributes.items():
        setattr(obj, name, value)
