"""A method, for callers and for servers. Its path and types are read from its `.proto` file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message_factory import GetMessageClass

CHANNEL_OPTIONS = (
    # On a Unix socket the C core would send the escaped path as `:authority`, which is no host name, and
    # strict servers reset such a stream. The kubelet has sent `localhost` itself since 1.26.
    ("grpc.default_authority", "localhost"),
    # A shared connection would bring its backoff along, of up to two minutes after a kubelet's absence.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # PodResources lists every Pod of the node in one message, which can pass the default of 4 MiB.
    ("grpc.max_receive_message_length", 64 << 20),
)


def address(socket: Path) -> str:
    return f"unix:{quote(bytes(socket))}"


class Method:
    def __init__(self, file: Any, service: str, name: str) -> None:
        method = file.services_by_name[service].methods_by_name[name]
        self.service: str = method.containing_service.full_name
        self.name = name
        self._streams: bool = method.server_streaming
        self._request = GetMessageClass(method.input_type)
        self._response = GetMessageClass(method.output_type)

    def on(self, channel: Any) -> Any:
        """The callable for a channel, be it a blocking one or one of `grpc.aio`."""
        return (channel.unary_stream if self._streams else channel.unary_unary)(
            f"/{self.service}/{self.name}", self._request.SerializeToString, self._response.FromString
        )

    def handler(self, behaviour: Callable[..., Any]) -> Any:
        wrap = grpc.unary_stream_rpc_method_handler if self._streams else grpc.unary_unary_rpc_method_handler
        return wrap(behaviour, self._request.FromString, self._response.SerializeToString)


def handlers(behaviours: Mapping[Method, Callable[..., Any]]) -> list[Any]:
    return [
        grpc.method_handlers_generic_handler(method.service, {method.name: method.handler(behaviour)})
        for method, behaviour in behaviours.items()
    ]
