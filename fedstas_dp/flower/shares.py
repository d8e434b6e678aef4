"""Sites that take shares of one data set. A row in two shares would be paid for twice over.

Only a server that has dealt the rows itself knows that the shares are apart. So shares are for a
public benchmark, which every server can read, and for `federation local`.
"""

import hashlib
from pathlib import Path

import numpy as np

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import Records, offsets_of
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.files import write_whole

SHARE = "share.sha256"


def deals(config: DataConfig) -> bool:
    """Whether the settings ask for several simulated clients."""
    return bool(config.partition_keys()) and config.simulated_clients > 1


def own_data_is_not_dealt(config: DataConfig) -> ConfigError:
    return ConfigError(
        f"data.{config.partition_keys()[0]} deals the rows to simulated clients, but machines that "
        "each deal a copy of your data could hold the same row. Give each site a file with only "
        "its own rows, or name the sites in data.client_column, and leave out "
        f"data.{', data.'.join(config.partition_keys())}. To simulate, use `federation local`"
    )


def share_of(records: Records, client: int) -> Records:
    """A copy of one client's rows."""
    start, stop = records.offsets[client : client + 2]
    inputs, targets = (part[start:stop].clone() for part in (records.inputs, records.targets))
    if (persons := records.persons) is not None:
        persons = persons[(start <= persons) & (persons <= stop)] - start
    identities = None if records.identities is None else records.identities[start:stop]
    return Records(inputs, targets, offsets_of([stop - start]), persons, identities)


def share_mark(share: Records, public: PublicData) -> str | None:
    """What a site and the server must agree on, or None if the rows are the site's own.

    Private rows have no hash here, since a server could test its guesses against one.
    """
    if not public.simulated or len(public.names) == 1:
        return None
    return share.digest() if public.benchmark else "pinned by `federation local`"


def pin_share(folder: Path, share: Records) -> None:
    """Tie a site's ledgers to the rows that it was dealt, or refuse other rows than those.

    Dealt again, a row could reach a second site, which would spend a whole budget on it too.
    """
    path, rows = folder / SHARE, share.identities
    digest = share.digest() if rows is None else hashlib.sha256(np.sort(rows).data).hexdigest()
    if not path.exists():
        write_whole(path, digest.encode(), 0o600)
    elif path.read_text() != digest:
        raise RunError(
            f"the site in {folder} would hold other rows than it was first dealt, and other sites "
            "may have spent their budget on them. Use the data and its settings as they were"
        )
