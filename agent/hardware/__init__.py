"""The node's GPUs, behind one narrow interface."""
