"""The tables of models and datasets, and the commands that use them."""
