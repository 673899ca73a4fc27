"""Servers whose handler does nothing, for the webhook to be compared with. They need the `bench` extra."""
