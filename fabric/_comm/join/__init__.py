"""Joining a job through torch.distributed, XLA or Horovod, which gives a strategy its Communicator."""
