"""Video files and folders of frames as clips that are decoded late."""
