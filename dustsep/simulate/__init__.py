"""Skies with known truth."""
