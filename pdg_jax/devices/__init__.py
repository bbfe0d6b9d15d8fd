"""The hardware: the device mesh, the choice of kernels, batched forward passes, and coordination between processes."""
