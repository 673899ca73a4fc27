"""The failure that the agent reports instead of raising any further."""

from gpuplane.api.node_state import Problem


class Obstacle(Exception):
    """Something keeps one GPU from serving for now. Its `problem` reaches the GPUDevice's condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)
