"""Findings, figures and the page, drawn from a result store alone."""
