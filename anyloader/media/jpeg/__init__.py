"""Reading only the part of a JPEG that a crop needs, and recoding one into tiles."""
