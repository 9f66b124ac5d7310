"""Declared state as plain data, for a checkpoint or for another rank."""
