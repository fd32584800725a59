"""The default mixture: the density of the other maps, given the reference map."""
