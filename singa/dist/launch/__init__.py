"""A process's place in its job: who it is, how it meets the others, and how it ends the job."""
