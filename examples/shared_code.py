"""Importing this lets the programs here import those of autograd/, whose code they share."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent / "autograd"))
