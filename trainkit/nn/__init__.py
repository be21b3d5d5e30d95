"""What a network is, and its layers and weights."""
