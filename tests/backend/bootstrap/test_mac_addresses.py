"""Plans the survey on the interfaces that a Mac lists."""

from lightning_ringstrategy.backend.bootstrap.interfaces import Address, offered
from lightning_ringstrategy.backend.bootstrap.survey.attempts import Planner, SurveyedHost

APPLES_OWN = ["anpi0", "anpi1", "ap1", "awdl0", "llw0", "utun0", "utun1", "utun2", "utun3"]
THUNDERBOLT = ["en2", "en3"]


def mac(rank, *more):
    own = [
        Address(name, f"fe80::{rank + 1}:{index + 1}", "fe80::/64", True)
        for index, name in enumerate(sorted(APPLES_OWN + THUNDERBOLT))
    ]
    addresses = offered([*own, *more], None)
    return SurveyedHost(
        members=[rank], ports={rank: 1}, name="", addresses=addresses, advertise=None, listed=False
    )


def test_every_pair_of_thunderbolt_ports_is_tried():
    here, peer = mac(0), mac(1)
    attempts = Planner(here, here.addresses, [here, peer]).plan(peer, [])
    tried = {(attempt.interface, attempt.far_interface) for attempt in attempts}
    assert tried >= {(near, far) for near in THUNDERBOLT for far in THUNDERBOLT}


def test_a_vpn_is_still_offered():
    tunnel = Address("utun3", "100.64.0.1", "100.64.0.1/32", True)
    assert tunnel in mac(0, tunnel).addresses
