import json
from contextlib import nullcontext

import pytest

from fedstas_dp import load_config
from fedstas_dp.engine.plugins import Plugins
from fedstas_dp.flower.client.report import compare, site_report
from fedstas_dp.flower.client.responder import Responder
from fedstas_dp.flower.client.settings import site_settings
from fedstas_dp.flower.coordinator import coordinate
from fedstas_dp.flower.keys import make_site, pin_each_other
from fedstas_dp.flower.public import server_data
from privacy import audit

NAMES = ("client-0", "client-1", "client-2")


class Wires:
    """Real sites in this process. `meddle(site, order, answer)` stands between them and the server.

    It returns what the server gets: `answer()`, another packet, or None for a reply that is lost.
    """

    def __init__(self, folder, settings, own=None, names=NAMES):
        dealt = {} if {"data", "data.path"} & settings.keys() else {"data.clients": 3}
        self.config = load_config({"rounds": 3, **dealt, **settings})
        self.out, self.names, self.own = folder / "run", names, own or {}
        self.folders = [folder / name for name in names]
        self.sites, self.connections, self.replies = {}, {}, {}
        self.sent, self.starts = [], 0
        self.meddle = lambda site, order, answer: answer()
        for site, name in enumerate(names):
            make_site(self.folders[site], name)
        self.keys = pin_each_other(self.folders)
        for site in range(len(names)):
            self.restart(site)

    def restart(self, site):
        settings = load_config(site_settings(self.config, self.names), self.own.get(site))
        self.sites[site] = Responder(
            settings, self.folders[site], Plugins.resolve(settings).releases
        )
        self.starts += 1
        self.connections[site] = str(self.starts)

    def train(self, **options):
        data = server_data(self.config.data, self.config.seed, self.names)
        options = {"wait": 0.01, "timeout": 0.01, **options}
        return coordinate(self.config, data, lambda _: nullcontext(self), self.out, **options)

    def checked(self, result):
        """Audit the report and compare it with each site. Gives each one's unused charges."""
        verdict = audit(self.out)
        assert verdict.arithmetic_holds, verdict.findings
        assert verdict.holds == (self.config.noise_seed is None)
        outcomes = [compare(site_report(folder), result.report) for folder in self.folders]
        assert [outcome.faults for outcome in outcomes] == [()] * len(outcomes)
        return [outcome.unanswered for outcome in outcomes]

    def once(self, site, channel, number, act):
        """Meddle with one message, the first time that it is sent."""
        pending = [act]

        def meddle(to, order, answer):
            if pending and (to, order["channel"], order["round"]) == (site, channel, number):
                return pending.pop()(answer)
            return answer()

        self.meddle = meddle

    def online(self):
        return dict(self.connections)

    def send(self, packets, seconds):
        tickets = {}
        for site, packet in packets.items():
            self.sent.append((site, packet))
            tickets[site] = str(len(self.sent))
            order = json.loads(packet.header)
            order |= order.get("request") or {"channel": order["kind"], "round": None}
            reply = self.meddle(site, order, lambda s=site, p=packet: self.sites[s](p))
            if reply is not None:
                self.replies[tickets[site]] = reply
        return tickets

    def receive(self, tickets):
        return {each: self.replies.pop(each) for each in list(tickets) if each in self.replies}


@pytest.fixture
def wires(tmp_path, monkeypatch):
    monkeypatch.setattr("fedstas_dp.flower.server.availability.POLL_SECONDS", 0.002)
    return lambda settings=None, folder=tmp_path, **options: Wires(
        folder, settings or {}, **options
    )
