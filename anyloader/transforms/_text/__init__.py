"""Transforms of captions, and tokenizing."""
