"""Following objects from frame to frame, and the events that they cause."""
