"""Proto enums as people and JSON spell them: in lower case, without their prefix."""

from typing import TYPE_CHECKING, TypeVar

from google.protobuf.descriptor import EnumDescriptor

if TYPE_CHECKING:
    from google.protobuf.internal.enum_type_wrapper import _EnumTypeWrapper

_Value = TypeVar("_Value", bound=int)


def prefix_of(enum: EnumDescriptor) -> str:
    return str(enum.values_by_number[0].name).removesuffix("UNSPECIFIED")


def word_in(enum: EnumDescriptor, value: int) -> str:
    """A value from a newer server is spelled as its number."""
    known = enum.values_by_number.get(value)
    return known.name.removeprefix(prefix_of(enum)).lower() if known else str(value)


def word_for(enum: "_EnumTypeWrapper[_Value]", value: _Value) -> str:
    return word_in(enum.DESCRIPTOR, value)


def words_of(enum: "_EnumTypeWrapper[_Value]") -> dict[str, _Value]:
    """Every value but the unspecified one."""
    return {word_for(enum, value): value for value in enum.values() if value}
