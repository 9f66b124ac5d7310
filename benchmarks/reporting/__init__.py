"""The parts of gpu_report.py. They import only the standard library, as singa may be unbuilt."""
