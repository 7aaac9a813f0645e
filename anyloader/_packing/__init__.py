"""Packs: any dataset as ordinary WebDataset shards that load fastest, with a small manifest."""
