"""Questions about models and engines."""
