"""A URL's query as a struct."""

from typing import TypeVar

import msgspec
from aiohttp import web

from toolcell.contract import Refused
from toolcell.web import checked_label, validation_refusal

T = TypeVar("T")


def read_query(request: web.Request, kind: type[T]) -> T:
    """An empty value counts as left out, as forms send it. Raises Refused."""
    values: dict[str, str] = {}
    for key, value in request.query.items():
        if key in values:
            raise Refused(400, "was sent more than once", field=key)
        if value:
            values[checked_label(key, "query")] = checked_label(value, key)
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise validation_refusal(error) from None
