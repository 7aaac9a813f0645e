"""Programs that the distributed tests launch, and the parts of them that they run alone too."""
