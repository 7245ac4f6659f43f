"""Tools that inspect, compare, measure and predict models and engines."""
