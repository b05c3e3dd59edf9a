"""Internal. The `reference`, `cpu` and `cuda` back ends, behind `interface.Kernels`."""
