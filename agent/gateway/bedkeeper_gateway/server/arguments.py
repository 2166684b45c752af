"""Each tool's arguments. Their schemas are what `tools/list` shows."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Base64Bytes, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_SHA256 = r"^[0-9a-f]{64}$"
RequestId = Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]{1,128}$")]
Word = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]


def _iso_8601(value: object) -> datetime:
    # Pydantic would also take a number, and guess whether it counts seconds or milliseconds.
    if not isinstance(value, str):
        raise ValueError("give ISO 8601 text in UTC, such as 2030-01-31T12:00:00Z")
    return datetime.fromisoformat(value)


class Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Leased(Arguments):
    """A missing lease is a wrong one, so that a request is recorded, or a repeat answered, before it is checked."""

    lease_id: str = ""
    token: str | int = ""


class Journaled(Leased):
    request_id: RequestId | None = None
    not_after: Annotated[AwareDatetime, BeforeValidator(_iso_8601)] | None = None

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.request_id is None) != (self.not_after is None):
            raise ValueError("give both request_id and not_after, or neither")
        return self


class Submit(Journaled):
    bundle_b64: str | None = None
    xlsx_b64: str | None = Field(default=None, description="Another name for bundle_b64.")
    bundle_sha256: str | None = Field(default=None, description="If given, the staged payload must have this digest.")
    uploaded: bool = Field(default=False, description="The payload is the one that bundle_upload has stored.")
    module: Word = ""
    context: dict[str, Any] | None = None
    args: tuple[Word, ...] = Field(default=(), max_length=256)
    time_limit_s: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _one_payload(self) -> Self:
        if (self.bundle_b64 is not None) + (self.xlsx_b64 is not None) + self.uploaded != 1:
            raise ValueError("give the payload as one of bundle_b64 and xlsx_b64, or as uploaded")
        if self.uploaded and not re.fullmatch(_SHA256, self.bundle_sha256 or ""):
            raise ValueError("name an uploaded payload with bundle_sha256, in lower case")
        return self


class Upload(Leased):
    bundle_sha256: str = Field(pattern=_SHA256)
    offset: int = Field(ge=0)
    part_b64: Base64Bytes


class UploadImage(Leased):
    image_sha256: str = Field(pattern=_SHA256)
    offset: int = Field(ge=0)
    part_b64: Base64Bytes


class ApplyChange(Journaled):
    change: Word
    image_sha256: str | None = Field(default=None, pattern=_SHA256, description="Of what image_upload has stored.")
    image_name: Word = ""
    parameters: dict[str, Word] = {}
    devices: tuple[Word, ...] | None = Field(default=None, description="If given, the change may go to no others.")


class OfRequest(Arguments):
    request_id: RequestId


class OfTask(Arguments):
    task_id: Word


class OfResults(OfTask):
    page: int | None = Field(default=None, ge=0, description="From 0. case_status says how many there are.")


class Prepare(Leased):
    device_build: Word = ""


class Probe(Leased):
    command: str
    device_index: int = Field(default=0, ge=0)
    device: Word = Field(default="", description="Its name, in place of device_index.")


class Topology(Leased):
    refresh: bool = False


class InitDevice(Leased):
    step: Literal["prepare", "confirm"]
    confirmation: str = ""
