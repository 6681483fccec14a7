"""The transforms of the DICOM job, and the planning and decoding behind them."""
