"""Provide random streams, samplers and convergence checks that work with any model."""
