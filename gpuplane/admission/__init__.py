"""Admission handlers, and the manifests that put them and the policies in force."""
