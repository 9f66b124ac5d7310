"""Hides NVIDIA's packages."""
