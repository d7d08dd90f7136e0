"""Starting a node of a cluster. test_slurm.py starts real ones."""

from unittest import mock

import pytest
import ray

from sweeps.runner import ray_cluster


def test_a_node_that_is_slow_to_register_is_waited_for(monkeypatch):
    answers = [RuntimeError("not found"), {"node_id": "a1"}]
    monkeypatch.setattr("ray._private.services.get_node", mock.Mock(side_effect=answers))
    with ray_cluster.patient_start():
        assert ray._private.services.get_node("head:6379", "a1") == {"node_id": "a1"}


def test_a_node_that_never_registers_ends_in_ray_s_own_error(monkeypatch):
    monkeypatch.setattr("ray._private.services.get_node", mock.Mock(side_effect=RuntimeError("not found")))
    monkeypatch.setattr(ray_cluster, "_ANSWER_WITHIN_S", 0.1)
    with ray_cluster.patient_start(), pytest.raises(RuntimeError, match="not found"):
        ray._private.services.get_node("head:6379", "a1")
