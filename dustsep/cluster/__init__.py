"""Ranks, threads, sharing out jobs and failing together. The only user of mpi4py."""
