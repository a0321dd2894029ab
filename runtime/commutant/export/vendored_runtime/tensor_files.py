"""The safetensors format: the header's length, the header as JSON, and then each tensor's bytes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
METADATA = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the safetensors library reads no longer header


def encode_tensors(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
    if not all(isinstance(text, str) for text in metadata.values()):
        raise TypeError("notes must be text")
    names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {METADATA: dict(metadata)}
    data = bytearray()
    # Sorted by descending element size, so that each tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        if tensor.dtype not in names:
            raise TypeError(f"{name} has dtype {tensor.dtype}, which cannot be saved")
        content = bytearray(tensor.nbytes)
        if content:
            torch.frombuffer(content, dtype=tensor.dtype).copy_(tensor.detach().flatten())
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        data += content
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"header too large: {len(text):,} bytes, past the limit of {MAX_HEADER_BYTES:,}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + data


def decode_tensors(content: bytes) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """Return the metadata and the tensors. Raise ValueError for malformed `content`."""
    start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    data, tensors, end = memoryview(content)[start:], {}, 0
    try:
        header = json.loads(content[LENGTH_BYTES:start])
        metadata = {key: str(text) for key, text in (header.pop(METADATA, None) or {}).items()}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape, first = DTYPES[entry["dtype"]], entry["shape"], end
            end += math.prod(map(int, shape)) * dtype.itemsize
            if entry["data_offsets"] != [first, end] or not first <= end <= len(data):
                raise ValueError(f"the bytes of {name!r} are missing or misplaced")
            if first == end:
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                tensors[name] = torch.frombuffer(bytearray(data[first:end]), dtype=dtype).view(shape).clone()
    except (KeyError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from None
    if start + end != len(content):
        raise ValueError("its length is not the one that its header gives")
    return metadata, tensors
