"""`fabric doctor --train`: training a tiny model on this machine's devices, and comparing it with plain PyTorch.

The command's own process touches no device. It lists the trials (`trials.py`), and starts ranks for them and watches
those (`runner.py`). The ranks (`ranks.py`) train and compare (`training.py`), and write down how far they are
(`progress.py`).
"""
