"""The training loop, with its budget, optimiser and checkpoints."""
