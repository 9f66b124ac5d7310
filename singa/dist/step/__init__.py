"""A data-parallel training step: its buckets, their schedule, and accumulation."""
