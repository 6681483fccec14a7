"""The transforms of the slide job, and the planning and decoding behind them."""
