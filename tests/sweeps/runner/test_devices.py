from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeps.core import InputError, Resources
from sweeps.runner.devices import Amount, Demand, amount_for, choose_schedule, divide, shared_amount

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
    granted = divide([Amount(99, gpus)], [Demand("", Amount(1, apiece), 1, most) for apiece, most in wishes])
    left = gpus - sum(count * apiece for count, (apiece, _) in zip(granted, wishes, strict=True))
    assert left >= 0
    assert all(count == most or apiece > left for count, (apiece, most) in zip(granted, wishes, strict=True))


@pytest.mark.parametrize(("gpus", "schedule"), [(1, "staged"), (2, "staged"), (3, "streaming")])
def test_auto_streams_only_when_every_step_has_a_gpu(gpus, schedule):
    assert choose_schedule("auto", [Amount(16, gpus)], FLOW) == schedule


def test_what_can_never_fit_is_refused_with_the_numbers():
    with pytest.raises(InputError, match=r"the trainer needs 1 GPU and 1 CPU .* has 0 GPUs and 2 CPUs"):
        choose_schedule("auto", [Amount(2, 0)], FLOW)
    with pytest.raises(InputError, match=r"streaming needs room .* has 2 GPUs"):
        choose_schedule("streaming", [Amount(16, 2)], FLOW)


def test_training_takes_every_device_but_that_of_an_engine_which_it_waits_for():
    trainer = Demand("train", ONE_GPU, 1, 27, greedy=True)
    engine = Demand("engine", ONE_GPU, 0, 9, waiting=50)
    judge = Demand("judge", ONE_GPU, 0, 9, waiting=5)
    assert divide([Amount(32, 8)], [trainer, engine, judge]) == [8, 0, 0]
    assert divide([Amount(32, 8)], [trainer, replace(engine, least=1), judge]) == [7, 1, 0]


def test_engines_and_judges_share_devices_by_their_work_and_a_restart_must_pay():
    engine, judge = (Demand("", ONE_GPU, 0, 99, waiting=1, remaining_s=seconds) for seconds in (3000, 1000))
    assert divide([Amount(32, 8)], [engine, judge]) == [6, 2]
    running = [replace(demand, held=4, restart_s=120) for demand in (engine, judge)]
    assert divide([Amount(32, 8)], running) == [5, 3]
    assert divide([Amount(32, 8)], [replace(unit, remaining_s=unit.remaining_s / 10) for unit in running]) == [4, 4]


@pytest.mark.parametrize(
    ("runs", "runs_per_gpu", "cpus", "share"),
    [(64, 9, 64, 0.25), (64, 3, 64, 0.5), (64, 1, 64, 1), (15, 9, 64, 1), (64, 9, 16, 0.5)],
)
def test_small_runs_share_gpus_only_when_every_gpu_still_gets_some(runs, runs_per_gpu, cpus, share):
    assert shared_amount(ONE_GPU, [Amount(cpus, 8)], runs, runs_per_gpu) == Amount(1, share)
