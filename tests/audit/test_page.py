import math
import shutil

import numpy as np
import pytest
import torch
from markupsafe import escape
from torch import nn

from privacy import GaussianFilter, Report
from privacy.report.page import render
from privacy.report.page.content import Content

SCOPES = ["person, distributed", "central", "client, central"]
HOSTILE = '"><script>alert(1)</script><img src=x>{{ 7 * 7 }}' + "W" * 5000


def hostile(report):
    report["clients"] = [f"{k}{HOSTILE}" for k in range(8)]
    report.update(notes=[HOSTILE], not_protected=[HOSTILE], stopped=HOSTILE, gate_reason=HOSTILE)
    report["settings"]["report.purpose"] = report["channels"][0]["title"] = HOSTILE
    report["rounds"][-1]["scores"][HOSTILE] = 1.0
    report["versions"] = {HOSTILE: HOSTILE}
    return Report.model_validate(report)


def test_the_page_claims_only_what_the_report_does(document, any_run):
    report = Report.model_validate(document(any_run))
    page = render(report)
    guaranteed = report.guarantee is not None
    assert ("No privacy guarantee" in page) != guaranteed
    assert ("Members found" in page) == ("The figure to quote" in page) == guaranteed
    assert ("promises next to nothing" in page) == (any_run == "large budget")
    assert ("no secure aggregation ran" in page) == ("distributed" in any_run)
    assert ("Guarantee for each " + report.promise.unit in page) == guaranteed
    assert all(escape(each.title(report.promise).capitalize()) in page for each in report.observers)
    assert ("No limit" in page) == (report.gate is None)
    assert sum(c.adds or 0 for c in Content(report).channels()) == pytest.approx(max(report.spends))


def test_a_report_at_fault_gets_findings_and_no_figures(document, audited):
    report = document()
    report["guarantee"]["epsilon"] = 0.5
    page = render(Report.model_validate(report), audited(report))
    assert "does not hold" in page and "guarantee.epsilon" in page and "<svg" not in page


def test_a_regression_run_shows_its_loss_and_scores(small_run, tmp_path):
    *clients, test = ((torch.randn(50, 4), torch.randn(50, 1)) for _ in range(5))
    result = small_run(
        metrics={"worst_error": lambda outputs, targets: (outputs - targets).abs().max()},
        model=nn.Linear(4, 1),
        clients=clients,
        test=test,
        loss="squared_error",
        out=tmp_path,
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Loss by round" in page and "Accuracy" not in page
    assert f"<b>{result.scores['r2']:.3g}</b>" in page and "worst_error" in page


def test_a_run_with_no_rounds_has_a_page(document):
    report = document()
    report.update(rounds=[], charges=report["charges"][:1], spends=[0.06] * 8, strata=None)
    assert "No round finished" in render(Report.model_validate(report))


def test_text_stays_text(document):
    page = render(hostile(document()))
    assert "<script" not in page and "<img" not in page and "{{ 7 * 7 }}" in page


def test_the_page_does_not_grow_with_the_run(document):
    report = Report.model_validate(document())
    count, first = 100_000, report.rounds[0]
    large = {
        "clients": tuple(map(str, range(count))),
        "spends": (*report.spends, *np.linspace(0, 0.05, count - 8)),
        "strata": np.arange(count) % 1000,
        "rounds": tuple(first.model_copy(update={"round": r + 1}) for r in range(10_000)),
    }
    assert len(render(report.model_copy(update=large))) < 40_000


def test_the_attack_figures_are_the_gates_and_never_the_historys(document):
    report = Report.model_validate(document())
    at_five_percent = dict(Content(report).detections())[0.05]
    assert 0.05 < at_five_percent < 0.25  # Epsilon 3 alone would allow 0.95.
    assert f"at most {math.ceil(at_five_percent * 1000) / 10:g}%" in render(report)
    shorter = report.model_copy(update={"rounds": report.rounds[:1], "charges": report.charges[:3]})
    assert Content(shorter).detections() == Content(report).detections()


def test_mu_is_given_with_its_regret(document):
    report = Report.model_validate(document())
    exact = report.model_copy(update={"gate": GaussianFilter(limit=0.25), "size_epsilon": 0.0})
    assert "μ = 0.501, exactly" in render(exact)  # It is rounded up.
    assert "with a regret of" in render(report)
    assert "overstates" not in render(Report.model_validate(document("gaussian")))
    assert "overstates" in render(Report.model_validate(document("filter")))
    assert "μ" not in render(Report.model_validate(document("large budget")))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.mark.browser
@pytest.mark.parametrize("width", [360, 1200])
@pytest.mark.parametrize(
    "name", ["plan", "paper", "small budget", "large budget", "hostile", *SCOPES]
)
def test_the_page_in_a_browser(browser, document, tmp_path, name, width):
    report = hostile(document()) if name == "hostile" else Report.model_validate(document(name))
    path = tmp_path / "report.html"
    path.write_text(render(report), encoding="utf-8")
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert events == [path.as_uri()] and not page.locator("script, img, link").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert report.clients[np.argmax(report.spends)][:40] in page.inner_text("#channels")
    assert page.inner_text("#guarantee b") == (
        f"ε = {report.budget.epsilon:g}" if report.guarantee else "None"
    )
    assert float(page.inner_text("#spend b")) == pytest.approx(max(report.spends), rel=1e-4)
    clipped = page.evaluate(
        """[...document.querySelectorAll('svg > *')].filter(mark => {
            const a = mark.getBoundingClientRect(), b = mark.parentNode.getBoundingClientRect();
            return a.left < b.left - 2 || a.right > b.right + 2 || a.top < b.top - 2
                || a.bottom > b.bottom + 2;
        }).map(mark => mark.outerHTML)"""
    )
    assert page.locator("svg").count() >= 4 and not clipped
