import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeps.core import InputError, Resources
from sweeps.runner.devices import Amount, Demand, amount_for, choose_schedule, divide

ONE_GPU = Amount(1, 1)
FLOW = [("the trainer", ONE_GPU), ("the engine", ONE_GPU), ("the judge", ONE_GPU)]


def test_a_worker_gets_a_gpu_where_there_is_one_and_otherwise_half_the_cores():
    assert amount_for(Resources(), [Amount(4, 0), Amount(32, 8)]) == Amount(1, 1)
    assert amount_for(Resources(), [Amount(8, 0)]) == Amount(4, 0)


def test_training_takes_what_is_left_once_each_service_has_a_device():
    demands = [Demand("train", ONE_GPU, 1, 20, greedy=True), Demand("engine", ONE_GPU, 1, 9)]
    assert divide([Amount(32, 8)], demands) == [7, 1]
    assert divide([Amount(32, 8)], [Demand("train", ONE_GPU, 1, 2, greedy=True), demands[1]]) == [2, 6]


def test_a_worker_never_spans_nodes():
    assert divide([Amount(8, 3), Amount(8, 3)], [Demand("engine", Amount(1, 2), 1, 9)]) == [2]


@given(st.integers(0, 8), st.lists(st.tuples(st.sampled_from([0.25, 0.5, 1, 2]), st.integers(1, 9)), max_size=4))
def test_no_gpu_is_given_twice_and_none_that_could_be_used_is_left(gpus, wishes):
    granted = divide([Amount(99, gpus)], [Demand("", Amount(1, each), 1, most) for each, most in wishes])
    left = gpus - sum(count * each for count, (each, _) in zip(granted, wishes, strict=True))
    assert left >= 0
    assert all(count == most or each > left for count, (each, most) in zip(granted, wishes, strict=True))


@pytest.mark.parametrize(("gpus", "schedule"), [(1, "staged"), (2, "staged"), (3, "streaming")])
def test_auto_streams_only_when_every_step_has_a_gpu(gpus, schedule):
    assert choose_schedule("auto", [Amount(16, gpus)], FLOW) == schedule


def test_what_can_never_fit_is_refused_with_the_numbers():
    with pytest.raises(InputError, match=r"the trainer needs 1 GPU and 1 CPU .* has 0 GPUs and 2 CPUs"):
        choose_schedule("auto", [Amount(2, 0)], FLOW)
    with pytest.raises(InputError, match=r"streaming needs room .* has 2 GPUs"):
        choose_schedule("streaming", [Amount(16, 2)], FLOW)
