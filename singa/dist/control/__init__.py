"""How ranks agree, watch each other and report a failure."""
