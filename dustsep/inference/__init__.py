"""Minima, chains and errors, over any likelihood."""
