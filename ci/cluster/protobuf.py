"""Just enough protobuf for the kubelet's plugin APIs."""

VARINT = 0


def varint(number):
    data = bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    data.append(number)
    return bytes(data)


def field(number, *parts):
    """A string or a message."""
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(data)) + data


def flag(number):
    return varint(number << 3 | VARINT) + varint(1)


def read_varint(data, position):
    number = 0
    shift = 0
    while True:
        byte = data[position]
        position += 1
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return number, position


def values(data, number):
    """The values of one field of a message."""
    position = 0
    while position < len(data):
        key, position = read_varint(data, position)
        value, position = read_varint(data, position)
        if key & 7 != VARINT:
            end = position + value
            value = data[position:end]
            position = end
        if key >> 3 == number:
            yield value
