"""The chemistry and geometry of proteins, and scores that compare structures."""
