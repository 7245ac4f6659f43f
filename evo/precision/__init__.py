"""FP16, BF16 and I8 conversion, and the metrics that check it."""
