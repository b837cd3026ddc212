"""Communication between ranks. The rest of fabric uses one object, the `Communicator`: start with `communicator.py`.

A collective passes through three layers, each of which knows only those below it:

    collectives   join nested data into flat tensors, and check that all ranks have the same call and shapes
    transports    move tensors, and beside them bytes, over torch.distributed, shared memory, XLA or Horovod
    watchdog      numbers the calls, and ends a wait that cannot succeed with an error that says where each rank is

A strategy gets its Communicator from one of the files in `join/`, usually `group.py`, or from `Communicator.local`.
"""
