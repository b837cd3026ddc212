"""Models whose parameters are DTensors: running FSDP's units, reducing and stepping shards, and making them whole."""
