"""All that the driver knows, as one value, and the pure rules by which it changes."""
