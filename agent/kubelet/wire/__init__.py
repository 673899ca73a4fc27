"""The kubelet's messages. `python -m agent.rpc` makes the `_pb2` files from the `.proto` ones."""
