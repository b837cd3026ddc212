"""Communication between ranks. The rest of fabric uses one object, the `Communicator`.

    communicator.py   the Communicator: start reading here
    collectives.py    all_reduce, all_gather and broadcast on nested data
    gather.py         gather, whose values may differ in shape (merge.py has the rule that joins them)
    gradients.py      the backward passes of collectives
    checks.py         the small messages that confirm that all ranks are in the same call, with the same shapes
    watchdog.py       numbers the calls (calls.py), and ends a wait that cannot succeed (reports.py words the errors)
    monitor.py        the thread that speaks for a stuck rank, through the job's store (store_guards.py)
    claims.py         finds ranks that wait in different calls
    news.py           asks the ranks where they are when a wait has run out (stacks.py has their answer)
    stopping.py       raises Ctrl-C at the same place on all ranks
    threads.py        tells a rank's threads apart, so that they never get each other's results
    transport.py      the few operations that a Communicator needs, which c10d.py, shared_memory.py, horovod.py and
                      xla.py implement (messages.py carries bytes for them over gloo)

A strategy gets its Communicator from `group.join`, `horovod.join`, `xla.join` or `Communicator.local`.
"""
