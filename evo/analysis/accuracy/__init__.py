"""Accuracy against labels."""
