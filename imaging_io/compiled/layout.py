"""What the JPEG decoders and their caller must agree on."""

DC, AC, LOSSLESS = range(3)  # the kinds of Huffman table
SLOT_BITS = 11
SLOTS = 1 << SLOT_BITS
SLACK = 512  # bytes past the coded data, which is more than a block can take
