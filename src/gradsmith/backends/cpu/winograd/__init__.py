"""3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray (2016).

A tile of 2 x 2 results takes 16 products in place of 36. Along each axis,

    y = results(weights(g) * pixels(d))

for 4 pixels `d`, 3 taps `g` and 2 results `y`. Summed over channels, each of 16 *positions* is a
matrix product. A result depends only on the pixels under its own window, so a NaN spreads no
further than it would, but an infinity may become one. Larger tiles lose too many digits.
"""
