"""Runs the real controllers, webhooks and agents against the fakes, on virtual time."""
