"""Thin, snapshottable volumes on a shared LUN: the CSI driver. Only `gpuplane csi` loads this package."""
