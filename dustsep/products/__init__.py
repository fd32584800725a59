"""What is made from a fit: maps, cleaned bands, systematics and single spectra."""
