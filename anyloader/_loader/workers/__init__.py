"""Supervised worker processes that write batches into memory shared with the trainer."""
