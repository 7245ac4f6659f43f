"""Tasks, which turn a model's outputs into values such as labels and boxes."""
