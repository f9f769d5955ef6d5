"""Running a step on the ranks of an MPI job."""
