"""Tar shards: WebDataset files, their indexes, and the packs that `al.pack` writes."""
