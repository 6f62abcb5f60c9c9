"""Reading Protobuf with the descriptors that wrote it.

A plain proto3 field that is left out is its default, so a score of 0 is an answer. A field that knows whether it was
set is None if it was not. Enums become their names, timestamps epoch seconds, and bytes base64.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from reweigh.streams.core.codecs.values import decimal_number

Conversion = Callable[[Any], Any]

_WELL_KNOWN: dict[str, Conversion] = {
    "google.protobuf.Timestamp": lambda time: time.seconds + time.nanos / 1e9,
    "google.protobuf.Duration": lambda time: time.seconds + time.nanos / 1e9,
    "google.protobuf.Struct": MessageToDict,
    "google.protobuf.ListValue": MessageToDict,
    "google.protobuf.Value": MessageToDict,
    "google.protobuf.BytesValue": lambda wrapper: b64encode(wrapper.value).decode(),
    "google.type.Date": lambda date: f"{date.year:04}-{date.month:02}-{date.day:02}",
    "google.type.Decimal": lambda decimal: float(decimal.value or 0),
    "confluent.type.Decimal": lambda decimal: decimal_number(decimal.value, decimal.scale),
} | {
    f"google.protobuf.{kind}Value": attrgetter("value")
    for kind in ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String")
}


def protobuf_reader(files: Sequence[bytes]) -> Callable[[bytes], Any]:
    """`files` are serialized `FileDescriptorProto`s, each after those that it imports. The last is the schema."""
    pool = DescriptorPool()
    for file in files:
        pool.AddSerializedFile(file)
    root = FileDescriptorProto.FromString(files[-1])
    converts: dict[str, Conversion] = {}
    messages = {}
    for indexes, name in _messages(root.message_type, (), root.package):
        descriptor = pool.FindMessageTypeByName(name)
        messages[indexes] = GetMessageClass(descriptor).FromString, _message(descriptor, converts)

    def read(payload: bytes) -> Any:
        indexes, start = ((0,), 1) if payload[0] == 0 else _indexes(payload)
        parse, convert = messages[indexes]
        return convert(parse(payload[start:]))

    return read


def _messages(declared: Any, above: tuple[int, ...], scope: str) -> Iterator[tuple[tuple[int, ...], str]]:
    """Confluent's framing names a message by its position in the file, and then in each message round it."""
    for index, message in enumerate(declared):
        name = f"{scope}.{message.name}".lstrip(".")
        if not message.options.map_entry:
            yield (*above, index), name
            yield from _messages(message.nested_type, (*above, index), name)


def _indexes(payload: bytes) -> tuple[tuple[int, ...], int]:
    """Read a count and that many positions, all zigzag varints. Return the positions, and where they end."""
    numbers: list[int] = []
    number = shift = 0
    for end, byte in enumerate(payload[:100], 1):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number >> 1)
            number = shift = 0
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]), end
    raise ValueError("the message's position is cut short")


def _message(descriptor: Any, converts: dict[str, Conversion]) -> Conversion:
    """Protobuf's own MessageToDict is ten times slower, and writes 64-bit integers as text."""
    if known := _WELL_KNOWN.get(descriptor.full_name) or converts.get(descriptor.full_name):
        return known
    plain: list[str] = []
    others: list[tuple[str, bool, Conversion | None]] = []

    def convert(message: Any) -> dict[str, Any]:
        fields = {name: getattr(message, name) for name in plain}
        for name, may_be_unset, each in others:
            if may_be_unset and not message.HasField(name):
                fields[name] = None
            else:
                fields[name] = each(getattr(message, name)) if each else getattr(message, name)
        return fields

    converts[descriptor.full_name] = convert  # before its fields, which may be of this very type
    for field in descriptor.fields:
        each, may_be_unset = _field(field, converts), field.has_presence and not field.has_default_value
        if each or may_be_unset:
            others.append((field.name, may_be_unset, each))
        else:
            plain.append(field.name)
    return convert


def _field(field: Any, converts: dict[str, Conversion]) -> Conversion | None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        each = _value(field.message_type.fields_by_name["value"], converts)
        return lambda held: {str(key): each(value) if each else value for key, value in held.items()}
    each = _value(field, converts)
    if field.is_repeated:
        return (lambda values: list(map(each, values))) if each else list
    return each


def _value(field: Any, converts: dict[str, Conversion]) -> Conversion | None:
    if field.message_type:
        return _message(field.message_type, converts)
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if field.type == field.TYPE_BYTES:
        return lambda raw: b64encode(raw).decode()
    if field.type == field.TYPE_STRING and field.has_presence:  # proto2 lets any bytes into a string
        return lambda text: text if type(text) is str else text.decode()
    return None
