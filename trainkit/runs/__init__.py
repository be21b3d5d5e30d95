"""A run's folder: checkpoints, history, events and progress."""
