"""What passes between fireside's processes, and how they find each other."""
