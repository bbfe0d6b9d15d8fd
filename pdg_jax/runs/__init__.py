"""What describes and stores a run: configs, the run folder and its checkpoints."""
