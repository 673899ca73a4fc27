"""The Container Storage Interface: its messages, its server, and the Identity and Controller services."""

DRIVER = "lun.gpu.deckhouse.io"
