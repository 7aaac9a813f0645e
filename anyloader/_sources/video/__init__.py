"""Lists of videos or of their frames, and the views that a test takes of each."""
