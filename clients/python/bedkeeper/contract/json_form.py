"""Messages as JSON for scripts: every field present, in its proto name, and enum values as lower-case words."""

from base64 import b64encode
from collections.abc import Mapping, MutableSequence
from datetime import datetime, timezone
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.contract.enums import prefix_of, word_in


def json_form(value: object) -> Any:
    """Also looks inside dicts and lists. A field that is absent is null, and bytes are base64, as in proto's JSON."""
    if isinstance(value, Timestamp):
        return json_form(value.ToDatetime(timezone.utc))
    if isinstance(value, datetime):
        return value.astimezone(timezone.utc).isoformat(timespec="microseconds").replace("+00:00", "Z")
    if isinstance(value, Duration):
        return value.ToJsonString()
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, Message):
        return {field.name: _field(value, field) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {key: json_form(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_form(item) for item in value]
    return value


def _field(message: Message, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)

    def one(item: Any) -> Any:
        return word_in(field.enum_type, item) if field.enum_type else json_form(item)

    # Protobuf 4 has no `field.is_repeated`, and protobuf 7 no `field.label`.
    return [one(item) for item in value] if isinstance(value, MutableSequence) else one(value)


def from_json_form(data: Mapping[str, Any], message: Message) -> None:
    """Fill a message from its `json_form`. Fields and enum values that it does not know are left out."""
    ParseDict(_with_enum_names(data, message.DESCRIPTOR), message, ignore_unknown_fields=True)


def _with_enum_names(data: Any, descriptor: Any) -> Any:
    def restore(value: Any, field: Any) -> Any:
        if isinstance(value, list):
            return [restore(item, field) for item in value]
        if field.enum_type and isinstance(value, str):
            return prefix_of(field.enum_type) + value.upper()
        is_nested = field.message_type and not field.message_type.GetOptions().map_entry
        return _with_enum_names(value, field.message_type) if is_nested and isinstance(value, dict) else value

    return {name: restore(data[name], field) for name, field in descriptor.fields_by_name.items() if name in data}
