"""Sharding: from a graph over whole tensors to the graph that one rank of a mesh runs."""
