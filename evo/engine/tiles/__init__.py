"""Running a large picture as overlapping tiles, and merging what is found in them."""
