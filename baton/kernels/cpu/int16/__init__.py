"""Products in 16-bit fixed point, which a CPU does at twice the rate of fp32."""
