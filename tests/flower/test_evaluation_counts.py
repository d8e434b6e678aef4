"""The private evaluation, between the real server and real sites."""

import pytest

import fedstas_dp

HOLDOUT = {"evaluation.holdout": 0.3}


@pytest.mark.parametrize(
    "settings",
    [{}, {"trust": "distributed"}, {"trust": "central"}, {"training.sample_rate": 0.2}],
    ids=str,
)
def test_sites_whose_total_is_the_runs_give_the_simulators_scores(wires, settings):
    federation = wires({**HOLDOUT, "noise_seed": 5, **settings})
    result = federation.train()
    assert federation.checked(result) == [0, 0, 0] and not result.report.notes
    assert [len(charge.clients) for charge in result.report.charges[-2:]] == [3, 3]
    gate = result.report.settings["budget.gate"]
    simulated = fedstas_dp.run(federation.config, **{"budget.gate": gate}).report.performance
    found = result.report.performance
    assert found.units == pytest.approx(simulated.units, abs=0.2) and 380 < found.units < 480
    assert found.scores["accuracy"].value == pytest.approx(
        simulated.scores["accuracy"].value, abs=0.01
    )


def test_a_server_that_stops_after_the_last_round_evaluates_when_it_resumes(wires):
    def stop(metrics):
        if metrics.round == 3:
            raise KeyboardInterrupt

    federation = wires(HOLDOUT)
    with pytest.raises(KeyboardInterrupt):
        federation.train(on_round=stop)
    result = federation.train(resume=True)
    assert result.report.performance.scores and federation.checked(result) == [0, 0, 0]
    assert federation.train(resume=True).report == result.report


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_silent_site_stays_charged_and_a_sum_without_it_is_lost(wires, trust):
    federation = wires({**HOLDOUT, "trust": trust})
    federation.once(1, "evaluation", 4, lambda answer: None)
    result = federation.train()
    assert federation.checked(result) == [0, 1, 0]
    assert bool(result.report.performance.scores) == (trust == "local")


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_site_keeps_enough_of_its_total_for_the_evaluation(wires, trust):
    def stop(metrics):
        raise KeyboardInterrupt

    short = {site: {"budget.epsilon": 2.0} for site in range(3)}
    federation = wires({**HOLDOUT, "trust": trust, "input_statistics": False}, own=short)
    if trust == "distributed":  # Sites that restart with only that much left come back for it.
        with pytest.raises(KeyboardInterrupt):
            federation.train(on_round=stop)
        federation.restart(0)
    result = federation.train(resume=trust == "distributed")
    assert len(result.report.rounds) == 1 and result.report.performance.scores
    assert federation.checked(result) == [0, 0, 0] and len(result.report.charges[-1].clients) == 3
