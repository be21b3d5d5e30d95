"""A trained model in use: loading it, whoever wrote it, and running it."""
