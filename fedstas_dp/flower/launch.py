"""The server of a real federation, and a whole federation on one machine."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import tomli_w

from fedstas_dp.config.files import load_config
from fedstas_dp.config.schema import Config
from fedstas_dp.data.load import load
from fedstas_dp.engine.results import Result
from fedstas_dp.engine.version1 import leaking_split
from fedstas_dp.errors import ConfigError
from fedstas_dp.flower import keys
from fedstas_dp.flower.client.settings import site_settings
from fedstas_dp.flower.coordinator import coordinate
from fedstas_dp.flower.processes import Child, free_port
from fedstas_dp.flower.public import ServerData, server_data, without_records
from fedstas_dp.flower.server.link import GridTransport, superlink
from fedstas_dp.flower.server.proxy import Endpoint
from fedstas_dp.flower.shares import pin_share, share_of
from fedstas_dp.flower.wire import Transport

LOCAL_SITES, LOCAL_ROUNDS, MOST_LOCAL_SITES = 3, 10, 32


def serve(
    config: Config,
    sites: dict[str, keys.PublicKey],
    server_keys: Path,
    listen: str,
    out: Path,
    **options: Any,
) -> Result:
    """Train with the sites of these names and public keys. `options` go to `coordinate`."""
    endpoint, site_keys = Endpoint.checked(listen, server_keys), list(sites.values())
    data = server_data(config.data, config.seed, tuple(sites))
    endpoint.check_free()
    return coordinate(config, data, partial(superlink, endpoint, site_keys), out, **options)


def run_local(config: Config, out: Path, **options: Any) -> Result:
    """Deal the configuration's data to sites that are separate processes, and train with them."""
    defaults: dict[str, Any] = {}
    if "rounds" not in config.model_fields_set:
        defaults["rounds"] = LOCAL_ROUNDS
    # Simulated clients of a user's data are the unit only where the user has asked for them.
    asked = config.unit != "client" or config.data.path is None
    if asked and config.data.clients is None and config.data.nominal_shape()[0] is not None:
        defaults["data.clients"] = LOCAL_SITES
    stated = config.person_sites if options.get("resume") else config.sites_per_person
    if config.unit == "person":  # The data is dealt here, so the limit is enforced.
        defaults["sites_per_person"] = config.person_sites
    config = load_config(config, defaults)
    if options.get("resume") and (old := leaking_split(out, config)):
        void = ServerData(old[0].records, old[0].public)
        return coordinate(config, void, _no_sites, out, void_because=old[1], **options)
    data = load(config.data, config.seed, unit=config.unit, sites_per_person=stated)
    names = data.public.names
    if len(names) > MOST_LOCAL_SITES:
        raise ConfigError(
            f"{len(names)} sites would each load torch in a process of their own. "
            f"The limit is {MOST_LOCAL_SITES}: for more, use `fedstas-dp run`"
        )
    shares, digest = [share_of(data.records, k) for k in range(len(names))], data.records.digest()

    def connect(private: Path) -> AbstractContextManager[Transport]:
        """Each site reads the data itself, and starts only if it finds the share dealt here."""
        for folder in _site_folders(names, private):
            pin_share(folder, shares.pop(0))
        return local_sites(config, names, private)

    data = without_records(data, names)
    return coordinate(config, data, connect, out, data_digest=digest, **options)


def _site_folders(names: tuple[str, ...], private: Path) -> list[Path]:
    folders = [private / f"site-{position}" for position in range(len(names))]
    for name, folder in zip(names, folders, strict=True):
        if not folder.exists():
            keys.make_site(folder, name)
    return folders


@contextmanager
def _no_sites(private: Path) -> Iterator[Transport]:
    yield cast(Transport, SimpleNamespace(keys=()))


@contextmanager
def local_sites(config: Config, names: tuple[str, ...], private: Path) -> Iterator[GridTransport]:
    """A SuperLink and a process for each site, with their keys and ledgers under `private`."""
    folders = _site_folders(names, private)
    if not (private / keys.CERTIFICATE).exists():
        keys.make_server_keys(private)
    settings = private / "site.toml"
    settings.touch(mode=0o600)
    settings.write_text(tomli_w.dumps(site_settings(config, names)), encoding="utf-8")
    endpoint = Endpoint(keys.LOOPBACK, free_port(), private.resolve())
    site_keys = keys.pin_each_other(folders)
    with superlink(endpoint, site_keys, private) as transport, ExitStack() as stack:
        sites = [
            stack.enter_context(
                start_site(settings, path, endpoint.address, private / keys.CERTIFICATE)
            )
            for path in folders
        ]
        for site in sites:  # All at once, before each is waited for.
            stack.callback(site.ask_to_stop)
        for site, name, path in zip(sites, names, folders, strict=True):
            site.wait_until((path / "supernode.log").exists, f"Site {name!r}")
        yield transport


def start_site(settings: Path, folder: Path, server: str, certificate: Path) -> Child:
    """`fedstas-dp federation site` as a child process."""
    command: list[str | Path] = [
        *(sys.executable, "-m", "fedstas_dp", "federation", "site", settings),
        *("--folder", folder, "--server", server, "--certificate", certificate),
    ]
    return Child(command, folder / "site.log")
