"""The webhook's serving certificate, issued and renewed in the cluster."""
