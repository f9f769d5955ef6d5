"""A linear layer fused with its cross entropy."""
