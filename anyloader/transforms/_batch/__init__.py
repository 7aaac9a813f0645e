"""Transforms that finish their work on a whole batch."""
