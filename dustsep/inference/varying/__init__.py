"""Fits in which spectral parameters vary over the sky."""
