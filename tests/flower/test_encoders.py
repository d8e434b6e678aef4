"""A site loads only the encoder that its own settings name."""

import shutil

import pytest

from fedstas_dp import InputError
from tests.encoders.conftest import cache, save_text_encoder, settings, text_encoder  # noqa: F401

pytestmark = pytest.mark.hf


@pytest.fixture
def own_files(settings, tmp_path):  # noqa: F811
    """The run's settings, with a file for each site."""
    header, *rows = settings["data.path"].read_text().splitlines()
    (folder := tmp_path / "sites").mkdir()
    for k in range(3):
        (folder / f"client-{k}.csv").write_text("\n".join([header, *rows[k::3]]))
    return settings | {"data.path": folder, "data.clients": None}


def test_sites_keep_the_same_encoder_in_folders_of_their_own(wires, own_files, tmp_path):
    copy = shutil.copytree(own_files["features"].removeprefix("hf:"), tmp_path / "elsewhere")
    federation = wires(own_files, own={0: {"features": f"hf:{copy}"}})
    result = federation.train()
    assert result.accuracy > 0.9
    federation.checked(result)
    assert not any("secret-project" in packet.header for _, packet in federation.sent)


def test_a_site_refuses_another_revision(wires, own_files, save_text_encoder, tmp_path):  # noqa: F811
    federation = wires(own_files, own={0: {"features": save_text_encoder(tmp_path / "own", 1)}})
    with pytest.raises(InputError, match=r"client-0.*model"):
        federation.train()


def test_a_site_that_names_no_encoder_loads_none(wires, text_encoder, monkeypatch):  # noqa: F811
    federation, loaded = wires(), []
    site = federation.sites[0]
    site._config = type(site._config)(
        **site._config.model_dump(exclude_unset=True, exclude={"model", "loss", "features"})
    )
    monkeypatch.setattr("fedstas_dp.encoders.frozen.find_source", loaded.append)

    def meddle(to, order, answer):
        packet = federation.sent[-1][1]
        header = packet.header.replace('"features":"none"', f'"features":"{text_encoder}"')
        return site(packet._replace(header=header)) if to == 0 else answer()

    federation.meddle = meddle
    with pytest.raises(InputError, match=r"client-0.*model"):
        federation.train()
    assert not loaded
