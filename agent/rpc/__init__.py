"""What all gRPC protocols here share. `python -m agent.rpc` makes the `_pb2` files from `.proto` ones."""
