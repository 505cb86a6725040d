"""Which addresses a listed name may resolve to. `ipaddress.is_global` is wrong for mapped and translated ones."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_PRIVATE = tuple(
    map(
        ip_network,
        ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15",
         "::1/128", "fc00::/7"),
    )
)  # fmt: skip
# Metadata services, and what is not one host at all. Only the address itself names one of these.
_SPECIAL = tuple(
    map(
        ip_network,
        ("0.0.0.0/8", "100.100.100.200/32", "168.63.129.16/32", "169.254.0.0/16", "192.0.0.0/24", "192.0.2.0/24",
         "192.88.99.0/24", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
         "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20", "fd00:ec2::/32", "fd20:ce::/32"),
    )
)  # fmt: skip
_GLOBAL_V6 = ip_network("2000::/3")
_CARRYING_V4 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))


def literal(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = literal(host)
    return host == "localhost" if address is None else address.is_loopback


def may_dial(answer: str, private: bool) -> bool:
    address = ip_address(answer)
    if any(address in network for network in _CARRYING_V4):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in _SPECIAL):
        return False
    if any(address in network for network in _PRIVATE):
        return private
    return address.version == 4 or address in _GLOBAL_V6
