"""Output formats: text, JSON Lines, Parquet, tensors, and annotated images and video."""
