"""Matrix products, and all that is computed as one."""
