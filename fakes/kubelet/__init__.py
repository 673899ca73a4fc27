"""A fake kubelet: the device manager, and a runtime whose containers only occupy GPUs."""
