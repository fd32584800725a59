"""Dust populations as a mixture of lines: likelihood, fit, evidence, membership and spectra."""
