"""Names that only the programs of SINGA 2.0 to 3.0 use. The core never calls them."""
