"""Building a trainer's routines from a backbone, a loss and an optimizer."""
