"""What the leader runs."""
