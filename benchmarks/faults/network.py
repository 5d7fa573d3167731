"""Damage to a host's TCP traffic, done by its firewall. `mend` ends it."""

from benchmarks.common.cluster import Host


def reset_connections(host: Host) -> None:
    """Each that is open now is reset by its next packet from another host. New ones are spared."""
    pair = "tcp sport . tcp dport"
    _on_arrival(
        host,
        f"tcp flags & syn == syn add @spared {{ {pair} }} accept",
        f"tcp flags & rst == 0 {pair} != @spared reject with tcp reset",
        declarations="set spared { type inet_service . inet_service; flags dynamic; };",
    )


def alter_bytes(
    host: Host, match: str = "", *, offset: int = 500, one_in: int = 1, packets: int | None = None
) -> None:
    """Overwrites 4 bytes, `offset` into the payload of arriving packets, or the first `packets`.

    TCP does not notice, as the kernel trusts the checksums of a virtual cable.
    """
    least = 52 + offset + 4  # IPv4 and TCP headers, with timestamps
    rule = f"meta l4proto tcp {match} meta length >= {least} numgen inc mod {one_in} == 0"
    if packets is not None:
        rule += f" numgen inc mod {2**31} < {packets}"
    _on_arrival(host, f"{rule} counter @th,{8 * (32 + offset)},32 set 0x5a5a5a5a")


def mend(host: Host) -> None:
    host.nft("flush ruleset")


def _on_arrival(host: Host, *rules: str, declarations: str = "") -> None:
    chain = "; ".join(["type filter hook input priority 0", 'iifname "lo" accept', *rules])
    host.nft(f"flush ruleset\ntable inet damage {{ {declarations} chain input {{ {chain}; }}; }}")
