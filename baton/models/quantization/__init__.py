"""The formats that weights are quantized in: one module for each."""
