"""`fedstas-dp federation`: a run across machines."""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedstas_dp.cli.options import Commands, add_config_options, config_from
from fedstas_dp.cli.run import new_folder
from fedstas_dp.errors import ConfigError, RunError

if TYPE_CHECKING:
    from fedstas_dp.engine.results import Metrics, Result


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser("federation", help="train across machines, on Flower")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(main: Callable[[argparse.Namespace], int], name: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=main.__doc__, description=main.__doc__)
        added.set_defaults(action=main)
        return added

    _add_run_options(action(_local, "local"))

    keys = action(_keys, "keys")
    keys.add_argument("folder", type=Path, metavar="DIR")
    whose = keys.add_mutually_exclusive_group(required=True)
    whose.add_argument("--site", metavar="NAME", help="the name of this site")
    whose.add_argument("--server", nargs="+", metavar="HOST", help="the server, as sites call it")

    server = action(_server, "server")
    _add_run_options(server)
    server.add_argument(
        "--keys",
        type=Path,
        required=True,
        metavar="DIR",
        help="holds server.crt, server.key and each site's NAME.pub",
    )
    server.add_argument(
        "--listen", default="127.0.0.1:9092", metavar="ADDRESS:PORT", help="default: %(default)s"
    )

    site = action(_site, "site")
    add_config_options(site)
    site.add_argument("--folder", type=Path, required=True, metavar="DIR", help="key and ledgers")
    site.add_argument(
        "--server", default="127.0.0.1:9092", metavar="HOST:PORT", help="default: %(default)s"
    )
    site.add_argument("--certificate", type=Path, metavar="FILE", help="default: DIR/server.crt")

    report = action(_report, "report")
    report.add_argument("folder", type=Path, metavar="DIR", help="the site's folder")
    report.add_argument("--check", type=Path, metavar="REPORT", help="a server's report.json")
    report.add_argument("--json", action="store_true", help="print JSON, with every charge")
    return parser


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.add_argument(
        "--allow-refusals", action="store_true", help="start even if some sites refuse the run"
    )
    for name, purpose in ("wait", "for all sites at the start"), ("timeout", "for a reply"):
        text = f"how long to wait {purpose} (default: %(default)s)"
        parser.add_argument(f"--{name}", type=float, default=600, metavar="SECONDS", help=text)


def main(arguments: argparse.Namespace) -> int:
    return int(arguments.action(arguments))


def _local(arguments: argparse.Namespace) -> int:
    """run a whole federation as separate processes on this machine"""
    _prepare_for_flower()
    from fedstas_dp.flower.launch import run_local

    return _train(arguments, run_local)


def _server(arguments: argparse.Namespace) -> int:
    """coordinate one run"""
    _prepare_for_flower()
    from fedstas_dp.flower.keys import read_sites
    from fedstas_dp.flower.launch import serve

    sites = read_sites(arguments.keys)
    return _train(arguments, serve, sites, arguments.keys, arguments.listen)


def _site(arguments: argparse.Namespace) -> int:
    """answer a server from this site's data, within this site's budget"""
    _prepare_for_flower()
    from fedstas_dp.engine.plugins import Plugins
    from fedstas_dp.flower.client.node import run_site
    from fedstas_dp.flower.keys import CERTIFICATE

    certificate = arguments.certificate or arguments.folder / CERTIFICATE
    config = config_from(arguments)
    run_site(
        config, arguments.folder, arguments.server, certificate, Plugins.resolve(config).releases
    )


def _keys(arguments: argparse.Namespace) -> int:
    """make the server's certificate, or a site's folder and key"""
    from fedstas_dp.flower import keys

    folder, name = arguments.folder, arguments.site
    if arguments.server:
        keys.make_server_keys(folder, arguments.server)
        print(f"Give {folder / keys.CERTIFICATE} to each site, and put their .pub files beside it.")
        return 0
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise ConfigError("--site: a name has up to 100 letters, digits, spaces, dots and dashes")
    keys.make_site(folder, name)
    (public := folder / f"{name}.pub").write_bytes(
        keys.public_text(keys.site_key(folder).public_key())
    )
    print(f"Give {public} to the server, and put its {keys.CERTIFICATE} in {folder}.")
    print(f"For secure aggregation, put the other sites' .pub files in {folder / keys.PEERS}.")
    return 0


def _report(arguments: argparse.Namespace) -> int:
    """show a site's spend, or check a server's report against it (exit 1 if they disagree)"""
    from pydantic import ValidationError

    from fedstas_dp.flower.client.report import compare, protected, site_report
    from privacy import Report

    own = site_report(arguments.folder)
    if arguments.check is None:
        budget = own.guarantee
        promise = budget and f"epsilon {budget.epsilon:g}, delta {budget.delta:g}, over all runs"
        lines = [
            f"Site       {own.site}",
            f"Guarantee  {promise or 'none: the noise is repeatable'}",
            f"Protects   {protected(own.promise)}",
            *([f"Person     {own.person}"] if own.person else []),
            f"Against    {own.promise.observer}",
            *(f"Outside    {each}" for each in own.promise.outside),
            f"Spend      {own.spend:.4g} (bookkeeping)",
            *(
                f"Run        {r.terms.run}: {len(r.charges)} releases, {r.spend:.4g}"
                for r in own.runs
            ),
        ]
        print(own.model_dump_json(indent=1) if arguments.json else "\n".join(lines))
        return 0
    try:
        outcome = compare(own, Report.model_validate_json(arguments.check.read_bytes()))
    except (OSError, ValidationError):
        raise RunError(f"{arguments.check} cannot be read as a privacy report") from None
    lines = [f"Disagrees: {fault}." for fault in outcome.faults]
    lines = lines or [f"The report agrees with the ledger of site {own.site!r}."]
    if outcome.unanswered:
        lines.append(f"It charges for {outcome.unanswered} requests that the site never answered.")
    print(outcome.model_dump_json(indent=1) if arguments.json else "\n".join(lines))
    return int(bool(outcome.faults))


def _train(arguments: argparse.Namespace, start: Callable[..., "Result"], *more: Any) -> int:
    from fedstas_dp.engine.folder import check_usable

    if arguments.resume and arguments.out is None:
        raise ConfigError("--resume needs --out, the folder of the run to continue")
    out = arguments.out or new_folder()
    check_usable(out, arguments.resume)
    config = config_from(arguments, out if arguments.resume else None)
    options = {
        name: getattr(arguments, name) for name in ("resume", "wait", "timeout", "allow_refusals")
    }
    try:
        result = start(config, *more, out, on_round=_show_round, **options)
    except (KeyboardInterrupt, OSError, RunError) as error:
        if (out / "private").is_dir() and not (arguments.resume and isinstance(error, RunError)):
            error.add_note(f"To continue, repeat the command with --resume and --out {out}")
        raise
    print(result)
    return 0


def _show_round(metrics: "Metrics") -> None:
    score = "" if metrics.accuracy is None else f", accuracy {metrics.accuracy:.1%}"
    line = f"Round {metrics.round}: asked {metrics.drawn} sites, spent {metrics.epsilon:.2f}{score}"
    print(line, file=sys.stderr)


def _prepare_for_flower() -> None:
    if find_spec("flwr") is None:
        raise ConfigError("this needs Flower. In a checkout, run: pip install '.[flower]'")
    if os.name != "posix":
        raise ConfigError("a federation runs on Linux or macOS. On Windows, use WSL")
    logger = logging.getLogger("fedstas_dp.flower")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as cleanly as on Ctrl-C.
