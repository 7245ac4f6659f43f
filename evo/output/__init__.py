"""Writing results: text, JSON Lines, Parquet, and annotated images and video."""
