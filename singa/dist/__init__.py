"""Data-parallel training: who the ranks are, how they agree, and how their data travels."""
