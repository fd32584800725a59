"""The mixtures as runs: their pairs or bands, their rival models, and what is stored of them."""
