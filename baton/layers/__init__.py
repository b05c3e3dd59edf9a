"""Internal. The layers that model families are assembled from."""
