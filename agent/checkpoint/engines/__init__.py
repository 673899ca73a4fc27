"""Device engines: one for each make of GPU, behind one interface."""
