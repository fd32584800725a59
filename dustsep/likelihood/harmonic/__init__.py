"""Solve for the amplitudes in harmonic space, with every band at its own beam and nside."""
