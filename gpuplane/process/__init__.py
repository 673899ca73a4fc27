"""What the controller, the webhook and the agent share as processes: flags, logs, probes and signals."""
