"""From loop IR to object code."""
