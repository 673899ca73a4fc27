"""The pool controller: membership, automatic assignment, node taints and pool status."""
