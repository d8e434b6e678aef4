"""Faults planted in the client code, and the game that has to catch each.

Run as a script, it times the whole default audit against each fault, with secret noise.
"""

import sys
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from fedstas_dp import load_config
from fedstas_dp.cli import main
from fedstas_dp.client import site, sums
from fedstas_dp.client.releases import (
    client_update,
    evaluation,
    linear_update,
    sketch,
    statistic,
    update,
)
from fedstas_dp.empirical import probe
from fedstas_dp.empirical.games import Games
from fedstas_dp.empirical.subject import Subject
from privacy import Geometric, Ledger, Permit, Scope, SubsampledGaussian
from privacy.core.costs import GaussianCost


def half_noise(real, permit, at, values, streams):
    clipped = values.copy()
    real(permit, at, values, streams)
    values[:] = (values + clipped) / 2


def on(kind, fault):
    """The fault, for the releases of one kind of mechanism only."""
    return lambda real, permit, *given: (
        fault(real, permit, *given) if permit.mechanism.kind == kind else real(permit, *given)
    )


def half_size_noise(real, mechanism, counts, streams):
    return real(Geometric(epsilon=2 * mechanism.epsilon), counts, streams)


def unclipped(real, *arguments, **keywords):
    contribution = real(*arguments, **keywords)
    return lambda batch, clip: contribution(batch, None)


def noise_of_first_step(real, permit, at, values, streams):
    if not hasattr(streams, "first_noise"):
        streams.first_noise = np.zeros(values.shape)
        real(permit, at, streams.first_noise, streams)
    values += streams.first_noise


def keys_of_first_round(real, holder, request, *arguments):
    holder._noise_seed = 0
    return real(holder, request.model_copy(update={"round": 1}), *arguments)


def noise_of_first_client(real, permit, at, values, streams):
    noise = np.zeros(values.shape)
    real(permit, at, noise, streams)
    values += noise[0]


def true_size_as_divisor(real, made, holdings, mechanism, sizes, *others, **keywords):
    real(made, holdings, mechanism, np.maximum(holdings.counts, sizes), *others, **keywords)


def one_draw_for_all_steps(real, mechanism, sizes, streams):
    return real(mechanism.model_copy(update={"draw": "shared"}), sizes, streams)


def cost_of_fresh_draws(real, mechanism):
    noise, steps = mechanism.noise_multiplier, mechanism.steps
    return GaussianCost(rate=mechanism.rate, noise_multiplier=noise, count=steps)


def charge_first_round_only(real, ledger, charges):
    real(ledger, [charge for charge in charges if charge.round <= 1])


def half_share(real, permit, at, values, asked, streams):
    parts = real(permit, at, values, asked, streams)
    return (parts + values * permit.coefficients(at, asked)[:, None]) / 2


def half_joint_noise(real, permit, total, streams):
    clipped = total.copy()
    real(permit, total, streams)
    total[:] = (total + clipped) / 2


def uncut_coefficients(real, permit, at, asked):
    return asked


def colluders_relied_on(real, scope, members):
    return max(members, 1)


def rows_as_units(real, holder, records, *arguments, **keywords):
    real(holder, records, *arguments, **keywords)
    holder._units, holder._offsets, holder._sizes = None, records.offsets, np.diff(records.offsets)


def each_row_clipped(real, backend, weights):
    def clipped_sums(batch, clip):
        drawn = batch.inputs, batch.targets, batch.rows, batch.summed_counts
        return backend.clipped_sums(weights, *drawn, clip)

    return clipped_sums


def each_row_counted(real, *arguments, **keywords):
    contribution = real(*arguments, **keywords)
    return lambda batch, clip: contribution(replace(batch, lengths=None), clip)


def each_at_full_weight(real, function, count, bins):
    contribution = real(function, count, bins)
    return lambda batch, clip: contribution(batch, clip) * count**0.5


def cost_at_one_site(real, mechanism):
    return real(mechanism.model_copy(update={"copies": 1}))


def raw_change(real, release):
    """The change in weights goes out as long as the planted gradient."""
    real(release)

    def total(batch, clip):
        return batch.targets.norm(dim=1).max() * bounded(batch, clip)

    bounded, release.contribution = release.contribution, total


def vote_on_top(real, release):
    """The change keeps its full length, so with the vote it is longer than the clip norm."""
    real(release)
    scale = torch.ones(release.width, dtype=torch.float64)
    scale[:-1] /= (1 - release.request.vote**2) ** 0.5
    bounded = release.contribution
    release.contribution = lambda batch, clip: bounded(batch, clip) * scale


def everyone_drawn(real, mechanism, sizes, streams):
    return real(mechanism.model_copy(update={"rate": 1.0}), sizes, streams)


WHOLE, GAUSSIAN = "participation", "* Gaussian at epsilon 3"
SUM, MEMBERS = "* joint sum", "* joint sum, by member"
SETTINGS = {
    "default": {"training.sample_rate": 0.3, "input_statistics": False},
    "distributed": {"trust": "distributed", "colluders": 2, "clients_per_round": 6},
    "central": {"trust": "central"},
    "person": {"unit": "person", "sites_per_person": 3},
    "holdout": {"unit": "person", "evaluation.holdout": 0.2},
    "client": {"unit": "client", "training.steps": 2},
    "secret cohorts": {"unit": "client", "trust": "central", "training.steps": 1},
}
Update = client_update.ClientUpdateRelease
# Each fault: what it replaces, its replacement, the game that catches it, and the settings.
BUGS = {
    "size noise halved": (Geometric, "release", half_size_noise, "* size, asked 4 times"),
    "sketch noise halved": (Permit, "add_noise", on("gaussian", half_noise), GAUSSIAN),
    "update noise halved": (Permit, "add_noise", on("subsampled_gaussian", half_noise), WHOLE),
    "sketch clipping off": (sketch, "vectors", unclipped, "sketch"),
    "statistic clipping off": (statistic, "vectors", unclipped, "* outer product"),
    "counts for each row": (evaluation, "vectors", each_row_counted, "evaluation", "holdout"),
    "histograms at full weight": (statistic, "histograms", each_at_full_weight, "* histograms"),
    "linear clipping off": (linear_update, "vectors", unclipped, "* linear update"),
    "update clipping off": (update, "gradients", unclipped, "update"),
    "noise reused across steps": (Permit, "add_noise", noise_of_first_step, "* step against step"),
    "noise reused across rounds": (
        *(site.Site, "_streams", keys_of_first_round),
        "* round against round",
    ),
    "noise reused across clients": (
        *(Permit, "add_noise", noise_of_first_client),
        "* client against client",
    ),
    "true size divides a sketch": (sums.Sums, "__init__", true_size_as_divisor, GAUSSIAN),
    "true size divides an update": (sums.Sums, "__init__", true_size_as_divisor, "* fresh draws"),
    "fresh draws are shared": (
        *(SubsampledGaussian, "masks", one_draw_for_all_steps),
        "* fresh draws",
    ),
    "shared draw charged as fresh": (
        *(SubsampledGaussian, "cost", cost_of_fresh_draws),
        "* shared draw",
    ),
    "later rounds not charged": (Ledger, "charge_together", charge_first_round_only, WHOLE),
    "share halved": (Permit, "member_parts", half_share, MEMBERS, "distributed"),
    "share halved in a simulation": (Permit, "member_parts", half_share, SUM, "distributed"),
    "coefficient not cut": (Permit, "coefficients", uncut_coefficients, MEMBERS, "distributed"),
    "colluders relied on": (Scope, "shares", colluders_relied_on, MEMBERS, "distributed"),
    "server noise halved": (Permit, "add_joint_noise", half_joint_noise, MEMBERS, "central"),
    "simulated noise halved": (Permit, "add_joint_noise", half_joint_noise, SUM, "central"),
    "person clipped row by row": (update, "gradients", each_row_clipped, "* one person", "person"),
    "rows counted as persons": (site.Site, "__init__", rows_as_units, "* one person", "person"),
    "person charged at one site": (
        *(SubsampledGaussian, "cost", cost_at_one_site),
        *("* one person", "person"),
    ),
    "client update unclipped": (Update, "prepare", raw_change, "update", "client"),
    "vote not paid for": (Update, "prepare", vote_on_top, "* one client", "client"),
    "every client drawn": (
        *(SubsampledGaussian, "masks", everyone_drawn),
        *("* secret cohorts", "secret cohorts"),
    ),
}
TRIALS = {"default": 12_000, "person": 12_000, "distributed": 16_000, "* one client": 50_000}


def setting_of(bug):
    return (*BUGS[bug], "default")[4]


@cache
def subject_of(setting):
    return Subject.of_config(load_config({"rounds": 4, "noise_seed": 1, **SETTINGS[setting]}))


def verdict(setting, name):
    """The games are made here, so that their fixed requests follow any fault."""
    games = Games(subject_of(setting), TRIALS.get(name) or TRIALS.get(setting, 2000))
    games = games.planned() | games.fixed()
    return games[name](name, 1 - 0.05 / len(games)).verdict


def plant(patch, bug):
    """Put the fault in place, and return the list of its calls."""
    owner, name, fault, *_ = BUGS[bug]
    real, calls = getattr(owner, name), []

    def faulty(*arguments, **keywords):
        calls.append(name)
        return fault(getattr(real, "fget", real), *arguments, **keywords)

    patch.setattr(owner, name, property(faulty) if isinstance(real, property) else faulty)
    return calls


@pytest.mark.parametrize("bug", BUGS)
def test_the_fault_is_caught(bug, monkeypatch):
    subject_of(setting_of(bug))
    calls = plant(monkeypatch, bug)
    assert verdict(setting_of(bug), BUGS[bug][3]) == "refuted"
    assert calls, "the client code never reached the planted fault"


@pytest.mark.parametrize(("setting", "game"), sorted({(setting_of(b), BUGS[b][3]) for b in BUGS}))
def test_the_same_trials_pass_with_no_fault(setting, game):
    assert verdict(setting, game) == "consistent"


def test_the_command_exits_1_and_names_the_game(monkeypatch, capsys):
    calls = plant(monkeypatch, "update clipping off")
    assert main(["probe", "--trials=500", "--no-files", "--set", "rounds=4", "noise_seed=1"]) == 1
    refuted = [line for line in capsys.readouterr().out.splitlines() if line.endswith("REFUTED")]
    assert calls
    assert {"update", "participation"} <= {line.split()[0] for line in refuted}
    assert not any(line.startswith(("size", "sketch")) for line in refuted)


if __name__ == "__main__":
    for bug in sys.argv[1:] or BUGS:
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, bug)
            start, findings = time.perf_counter(), probe(SETTINGS[setting_of(bug)], files=False)
        caught = [finding.game for finding in findings.games if finding.verdict == "refuted"]
        print(f"{bug}: {time.perf_counter() - start:.0f} s, {caught or 'MISSED'}", flush=True)
