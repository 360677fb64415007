"""A device that a test plays by hand, over the real protocol."""

import os

import numpy as np

from covey.core.values import codec
from covey.federated.fleets.remote.payloads import to_text
from covey.node.attestation.proof import DeviceKey, Prover
from covey.protocol import tokens
from covey.protocol.client.link import Link
from covey.protocol.devices.messages import SeatRequest, TaskFailure
from covey.protocol.messages import TaskReport
from tests.processes import wait_until


class ManualDevice:
    def __init__(self, cluster, name):
        self.name, self.key, credential = name, DeviceKey(os.urandom(32).hex()), tokens.new()
        enrolment = {"name": name, "credential_hash": tokens.hashed(credential), "key": self.key.public}
        cluster.api("POST", "/v1/devices", enrolment, cluster.token("node"))
        self.link, self.prover = Link(cluster.url, credential), Prover(self.key)

    def post(self, path, message):
        return self.prover.post(self.link, f"/v1/device/{path}", message, lambda *_: None)

    def check_in(self, **told):
        return self.link.call("POST", "/v1/device/check-ins", told)

    def offer(self, round=1):
        def offered():
            offer = self.check_in()["offer"]
            return offer and offer["round"] == round and offer

        return wait_until(offered, 60)

    def apply(self, offer):
        return self.post("assignments", SeatRequest(opening=offer["opening"]))

    def take_seat(self, round=1):
        self.work = self.apply(self.offer(round))["work"]
        assert self.work
        return self

    def report(self, w=1.0):
        """For `fleet_app` with no padding."""
        value = {"inline": to_text(codec.encode({"w": np.full(3, w), "padding": np.zeros(0, np.float32)}))}
        summary = to_text(codec.encode({"weight": 1, "metrics": {"calls": 1}}))
        return self.post(f"tasks/{self.work['id']}/report", TaskReport(summary=summary, value=value))

    def fail(self, outcome="framework_error", detail=None):
        failure = TaskFailure(phase="computation", outcome=outcome, detail=detail)
        return self.post(f"tasks/{self.work['id']}/failure", failure)
