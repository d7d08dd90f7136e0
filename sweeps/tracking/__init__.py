"""Sending a sweep to TensorBoard, MLflow and W&B, through their own clients. It needs no Ray."""

from sweeps.tracking.tracker import Tracker

__all__ = ["Tracker"]
