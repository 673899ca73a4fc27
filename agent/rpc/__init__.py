"""What the agent's gRPC protocols share. `python -m agent.rpc` makes the `_pb2` files from the `.proto` ones."""
