"""The Kubernetes runtime: client, informers, work queue, leader election and Events."""
