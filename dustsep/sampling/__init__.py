"""Random streams, samplers and convergence checks that know no model."""
