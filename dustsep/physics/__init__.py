"""Define physical constants, brightness units, bandpasses and the formulas of emission."""
