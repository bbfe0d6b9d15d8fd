"""The machine: its mesh of devices, the kernels that suit it, and batched passes."""
