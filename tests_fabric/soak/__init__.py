"""A seeded soak: training runs that meet one fault after another, and must end with the weights of an undisturbed one.

    python -m tests_fabric.soak --count 300

    training.py   the run, and the weights that plain PyTorch gives at each step
    stores.py     its storage: a disk, a mounted bucket, or an object store with no rename
    faults/       the kinds of fault (script.py is the run for those that need `fabric run`)
    trial.py      one run with its faults, and the verdicts: a hang, a lost checkpoint, wrong weights

The seed fixes each fault's kind, step, rank and delays. Where in the code a timed signal lands is up to the scheduler.
"""
