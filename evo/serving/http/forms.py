"""Reads a multipart form that has one file. Nothing is written to disk."""

import io
from typing import Any, NamedTuple

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header
from starlette.exceptions import HTTPException

_MAX_FIELDS = 100


class Form(NamedTuple):
    """A form's file, which is None if it has no whole one, and its other fields by name."""

    file_name: str
    file: bytes | None
    fields: dict[str, bytes]


def is_form(content_type: str | None) -> bool:
    return parse_options_header(content_type)[0].lower() == b"multipart/form-data"


def read_form(body: bytes, content_type: str | None) -> Form:
    """Parse a body, or raise a 400."""
    files: list[File] = []
    fields: list[Field] = []

    def add_file(file: Any) -> None:
        if files:
            raise HTTPException(400, "The form has several files; send one image a request.")
        files.append(file)

    def add_field(field: Any) -> None:
        fields.append(field)
        if len(fields) > _MAX_FIELDS:
            raise HTTPException(400, f"The form has more than {_MAX_FIELDS} fields.")

    try:
        parser = FormParser(
            "multipart/form-data",
            add_field,
            add_file,
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise HTTPException(400, f"The multipart form is invalid: {error}.") from None
    values = {_text(field.field_name): field.value or b"" for field in fields}
    if not files:
        return Form("", None, values)
    content = files[0].file_object
    assert isinstance(content, io.BytesIO)
    return Form(_text(files[0].file_name), content.getvalue(), values)


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
