"""The ways of moving tensors and bytes between ranks."""
