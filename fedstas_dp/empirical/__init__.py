"""The empirical audit of the product's code. See docs/empirical-audit.md."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedstas_dp.config.files import Source, load_config
from fedstas_dp.data.generators import forked
from fedstas_dp.empirical.file_games import from_files
from fedstas_dp.empirical.games import Games
from fedstas_dp.empirical.subject import Subject
from fedstas_dp.errors import ConfigError
from privacy import Report
from privacy.empirical import Finding, Findings
from privacy.empirical.trials import TRIALS, check_effort

__all__ = ["probe"]


def probe(
    config: Source | Report = None,
    *,
    trials: int = TRIALS,
    confidence: float = 0.95,
    files: bool = True,
    on_game: Callable[[Finding], object] | None = None,
    **settings: Any,
) -> Findings:
    """Run the real code with and without a planted unit, and bound epsilon from below.

    It reads none of your data and spends no budget.

    Args:
        config: A configuration as for `run`, whose plan is tested. Or a `Report`, the path of a
            `report.json` or a run's folder, whose gate, scope and charged mechanisms are tested.
        trials: Trials on each side of a short game. Long games get fewer.
        confidence: The least chance that all bounds hold at once, so that honest code passes.
        files: Whether to play the games that run the whole product on synthetic files, in a
            temporary folder.
        on_game: Called with each finding as it is made.
        **settings: Top-level settings, as for `run`. A report takes only `noise_seed`.
    """
    try:
        check_effort(trials, confidence)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    subject = _subject(config, settings)
    games = Games(subject, trials)
    chosen, findings = games.planned() | games.fixed(), []
    if files:
        chosen |= from_files(subject)
    with forked():  # Clients seed torch's generator for dropout.
        for name, game in chosen.items():
            findings.append(game(name, 1 - (1 - confidence) / len(chosen)))
            if on_game:
                on_game(findings[-1])
    return Findings(confidence=confidence, games=tuple(findings), notes=_notes(subject))


def names_report(source: object) -> bool:
    """Whether `source` is the path of a report or of a run's folder, and not of a TOML file."""
    if not isinstance(source, str | os.PathLike):
        return False
    return Path(source).expanduser().is_dir() or Path(source).suffix.lower() == ".json"


def _subject(source: Any, settings: dict[str, Any]) -> Subject:
    if not isinstance(source, Report) and not names_report(source):
        return Subject.of_config(load_config(source, settings))
    if others := settings.keys() - {"noise_seed"}:
        raise ConfigError(f"{min(others)}: a report is tested as it stands, so set only noise_seed")
    report = source if isinstance(source, Report) else Path(source).expanduser()
    return Subject.of_report(report, load_config(settings).noise_seed)


def _notes(subject: Subject) -> tuple[str, ...]:
    sent, scope = Counter(request.channel for request in subject.participation), subject.scope
    notes = [
        "*  uses fixed parameters, which show faults that a run's own could hide.",
        f"The unit is a {scope.unit}, and the trust model is {scope.trust}.",
        f"Releases in a participation: {', '.join(f'{name} {n}' for name, n in sent.items())}.",
    ]
    if subject.noise_seed is not None:
        notes.append("The noise is repeatable. These games do not use the seed, but anyone could.")
    return tuple(notes)
