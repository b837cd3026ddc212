"""The sharded checkpoint: a folder to which each rank writes its shards."""
