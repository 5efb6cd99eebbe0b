"""GPUs, CPUs and memory on this node, and who has leased them."""
