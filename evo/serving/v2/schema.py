"""The JSON of an inference request, as pydantic checks it."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

_Size = Annotated[int, Field(ge=0, lt=2**63)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class InputParameters(_Strict):
    binary_data_size: _Size | None = None


class OutputParameters(_Strict):
    binary_data: bool | None = None
    classification: int = 0  # this and the next are Triton's other extensions, read to refuse them
    shared_memory_region: str | None = None


class RequestParameters(_Strict):
    binary_data_output: bool = False


class RequestInput(_Strict):
    name: str
    shape: list[_Size] = Field(max_length=32)
    datatype: str
    data: Any = None
    parameters: InputParameters | None = None


class RequestOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class InferenceRequest(_Strict):
    id: str | None = None
    inputs: list[RequestInput] = Field(fail_fast=True)
    outputs: Annotated[list[RequestOutput], Field(fail_fast=True)] | None = None
    parameters: RequestParameters | None = None
