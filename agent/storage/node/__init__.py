"""The node: it owns volumes, grows them, hands them over, and mounts them."""
