"""Making the rows of a plan into a batch."""
