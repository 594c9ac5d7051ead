"""Parsing H.264 packets without decoding them, mainly to detect what decord reads exactly.

decord silently returns wrong frames for open GOPs, edit lists and changes of frame size, which
only the packets reveal.
"""

from typing import Any

_IDR_SLICE, _SEQUENCE_HEADER, _HEVC_SEQUENCE_HEADER = 5, 7, 33
_BT601 = {2, 5, 6}  # unspecified, BT.470BG, SMPTE 170M: the matrix that both readers apply alike
_FULL_RANGE = 2


def has_plain_header(stream: Any) -> bool:
    codec = stream.codec_context
    header = codec.extradata or b""
    return (
        codec.name == "h264"
        and codec.pix_fmt == "yuv420p"
        and codec.colorspace in _BT601
        and codec.color_range != _FULL_RANGE
        and codec.width % 2 == codec.height % 2 == 0
        and stream.index == stream.container.streams.video[0].index
        and len(stream.container.streams.video) == 1
        and len(header) > 4
        and header[0] == 1
        and header[4] & 3 == 3  # units are prefixed with their length, in four bytes
    )


def is_plain_packet(packet: Any) -> bool:
    """Whether `packet` is complete, displayed, free of sequence headers, and in a closed GOP."""
    units = split_units(packet)
    unit_types = {unit[0] & 31 for unit in units}
    return (
        bool(units)
        and not packet.is_discard
        and _SEQUENCE_HEADER not in unit_types
        and packet.is_keyframe == (_IDR_SLICE in unit_types)
    )


def split_units(packet: Any) -> list[memoryview]:
    """The NAL units of an H.264 or HEVC packet, or none if their lengths do not add up."""
    data, position, units = memoryview(packet), 0, []
    while position + 4 < len(data):
        length = int.from_bytes(data[position : position + 4])
        if length == 0:
            return []
        units.append(data[position + 4 : position + 4 + length])
        position += 4 + length
    return units if position == len(data) else []


def read_sequence_headers(packet: Any, codec: str) -> bytes | None:
    """The NAL units that define frame size and colours, or None if `packet` is malformed."""
    if not (units := split_units(packet)):
        return None
    if codec == "hevc":
        return b"".join(unit for unit in units if unit[0] >> 1 == _HEVC_SEQUENCE_HEADER)
    return b"".join(unit for unit in units if unit[0] & 31 == _SEQUENCE_HEADER)
