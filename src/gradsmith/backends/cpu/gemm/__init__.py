"""Matrix products, blocked as in Goto and van de Geijn, "Anatomy of High-Performance Matrix
Multiplication" (2008), around one micro-kernel as in BLIS (Van Zee and van de Geijn, 2015).

A tile of C, MR rows by NR columns, lives in registers. An MR block (MR rows of A) stays in L1, and
a packed block of B, KC terms by NC columns in panels of NR, in L2. A task takes MC rows.
"""
