"""`gpuplane doctor`: what a node lacks for the agent to work."""
