"""The LUN: logical volumes, their leases, and the record in which the catalog is kept."""
