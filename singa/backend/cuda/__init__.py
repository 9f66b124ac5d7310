"""A GPU's back end: its memory and streams, the capture of graphs, and a file for each family."""
