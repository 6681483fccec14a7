"""What a reader of CT or MR, in any format, says of its pixels: where they lie and what their values mean."""
