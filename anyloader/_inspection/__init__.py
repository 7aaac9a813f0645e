"""Looking at a dataset: checking every sample, and contact sheets of batches."""
