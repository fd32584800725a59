"""What is fitted: emission laws, the bands that see them, and one vector of parameters."""
