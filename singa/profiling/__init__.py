"""The times of operations, and the timeline."""
