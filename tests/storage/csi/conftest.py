from tests.storage.csi.rig import open_rig, rig

__all__ = ["open_rig", "rig"]
