"""Share work among MPI ranks and threads, and fail together. No other package uses mpi4py."""
