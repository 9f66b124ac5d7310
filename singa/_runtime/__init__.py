"""This process's environment, cores and optional packages."""
