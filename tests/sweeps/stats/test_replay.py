import numpy as np

from sweeps.stats.checks.replay import compare_replies


def replies(rng, in_file, prompts=130):
    """Each prompt has its own chance of an answer, with a mean of 0.62."""
    chances = rng.uniform(0.32, 0.92, (prompts, 1)) + np.array([in_file - 0.62] + [0] * 8)
    answers = rng.choice(["Here it is.", "Gladly, here."], chances.shape)
    return np.where(rng.random(chances.shape) < chances, answers, "Sorry.").tolist()


def test_the_study_s_wrong_dump_is_flagged(rng):
    assert np.mean([compare_replies(replies(rng, 0.43), n)[0].p_adjusted <= 0.05 for n in range(20)]) >= 0.9


def test_honest_files_get_even_p_values(rng):
    p = np.array([compare_replies(replies(rng, 0.62, prompts=20), n)[0].p_adjusted for n in range(200)])
    assert np.mean(p <= 0.05) <= 0.075
    assert 0.35 < np.mean(p <= 0.5) < 0.57


def test_identical_greedy_replies_pass_and_a_few_that_differ_do_not():
    same = [[f"Reply {n}."] * 9 for n in range(30)]
    assert compare_replies(same, 0)[0].p_adjusted == 1
    assert compare_replies([["Other.", *replies[1:]] for replies in same[:4]] + same[4:], 0)[0].p_adjusted < 0.01
