"""The real kubelet, reached by gRPC on Unix sockets. A simulation imports none of this."""
