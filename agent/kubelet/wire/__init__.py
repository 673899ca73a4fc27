"""The kubelet's messages. `python -m agent.kubelet.wire` makes the `_pb2` files from the `.proto` ones."""
