"""Where samples come from. `source.py` has the contract."""
