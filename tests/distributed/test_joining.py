import socket

import pytest

from wayfold import WayfoldError
from wayfold.distributed.runtime import join


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("http://127.0.0.1:8265", "address of a job server"),
        ("head", "no cluster's address"),
        ("127.0.0.1:port", "no cluster's address"),
    ],
)
def test_a_wrong_kind_of_address_is_explained(address, message):
    with pytest.raises(WayfoldError, match=message):
        join(address, 1)


def test_a_port_without_ray_ends_the_wait():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(WayfoldError, match="though something listens there"):
            join(address, 1)
    with pytest.raises(WayfoldError, match=r"No Ray cluster answers .*Connection refused"):
        join(address, 1)
