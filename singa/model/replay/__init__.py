"""Graph mode: when a step is rehearsed, captured or replayed, and when it must run eagerly."""
