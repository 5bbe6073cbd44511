"""Pydantic types for arrays that travel inside JSON, as base64."""

import base64
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator


def _decoder(dtype: str) -> PlainValidator:
    def decode(value: Any) -> np.ndarray:
        if isinstance(value, str):
            return np.frombuffer(bytearray(base64.b64decode(value, validate=True)), dtype)
        if not isinstance(value, np.ndarray):
            raise ValueError("expected base64")
        return np.ascontiguousarray(value, dtype)

    return PlainValidator(decode)


_ENCODE = PlainSerializer(lambda array: base64.b64encode(array.tobytes()).decode())

Int32Array = Annotated[np.ndarray, _decoder("<i4"), _ENCODE]
Uint8Array = Annotated[np.ndarray, _decoder("u1"), _ENCODE]
Float32Array = Annotated[np.ndarray, _decoder("<f4"), _ENCODE]
