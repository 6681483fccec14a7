"""What the JPEG codecs and their callers must agree on."""

DC, AC, LOSSLESS = range(3)  # the kinds of Huffman table
SLOT_BITS = 11
SLOTS = 1 << SLOT_BITS
SLACK = 512  # bytes past the coded data, which is more than a block can take

RECIPROCAL_BITS, LARGEST_STEP = 20, 15  # so many bits after the point divide exactly by a quantiser's step up to that
LARGEST_VALUE = 2048  # no coefficient of 8-bit pixels reaches it, nor a difference of two
ENCODER_SLACK = 1 << 15  # bytes past its room, which is more than the encoder writes between two checks
