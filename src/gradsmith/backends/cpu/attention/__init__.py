"""Attention that never stores the matrix of scores, after FlashAttention (Dao et al., 2022).

As there, the backward pass rebuilds probabilities from each row's maximum and sum. Unlike there,
MR whole rows of scores are held at a time, so the softmax needs no online rescaling.
"""
