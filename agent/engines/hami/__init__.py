"""The HAMi backend: slices as under DevicePlugin, which a preloaded library holds to their share."""
