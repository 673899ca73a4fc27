"""A real etcd and kube-apiserver, for tests and benchmarks. Not part of the package."""
