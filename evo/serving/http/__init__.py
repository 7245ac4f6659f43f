"""What holds for every route: who gets in, the limits on clients, and the form of errors."""
