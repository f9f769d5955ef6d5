"""A Python loop over a symbolic size, `for t in range(x.shape[1])`, as a scan.

The trace runs its first turn as it is, and then two turns that stand for all the others. If those
two have the same ops, they become the scan's body, and what the second reads of the first is what
the scan carries.
"""
