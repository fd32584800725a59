"""The component fit as a run: its grid, its best point, and what is stored of them."""
