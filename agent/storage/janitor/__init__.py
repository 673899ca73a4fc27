"""What the controller does to logical volumes: makes layers, folds hidden ones, and removes the dead."""
