"""Tests of the whole-dataset jobs. Also the programs that the distributed tests launch."""
