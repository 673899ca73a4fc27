"""The control plane: API types, Kubernetes runtime, controllers and admission."""
