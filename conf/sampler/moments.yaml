# For very large grids: a point costs the same at any nside.
kind: moments
recomputed: 32  # best points, fitted again exactly
