"""Tokenizers: opening, running and training them."""
