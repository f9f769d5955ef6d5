"""The ops of neural networks, all composites."""
