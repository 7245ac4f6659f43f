"""From a model's outputs to labels and boxes."""
