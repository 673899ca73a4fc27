import socket

import pytest

from simulator.live.programs import free_port

pytestmark = pytest.mark.sockets


def test_a_free_port_is_kept_from_others_and_open_to_a_server():
    address = "127.0.0.1", free_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address), socket.create_connection(address) as client:
        assert client.getpeername() == address
