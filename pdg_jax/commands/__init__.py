"""One module for each command. Each has a function of the same name, which `pdg_jax` exports."""
