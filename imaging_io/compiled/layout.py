"""What the JPEG decoders and their caller must agree on."""

DC, AC, LOSSLESS = range(3)  # the kinds of Huffman table
SLOT_BITS = 12
SLOTS = 1 << SLOT_BITS
SLACK = 512  # bytes past the coded data, which is more than a block can take
# The order in which a block's coefficients are coded, as row * 8 + column (ITU-T T.81 figure A.6).
ZIGZAG = sorted(range(64), key=lambda at: (diagonal := at // 8 + at % 8, at if diagonal % 2 else -at))
