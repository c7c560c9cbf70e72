"""Takes JPEG files apart and writes them segment by segment, so that a test can damage any one."""

from typing import NamedTuple

# The codes of segments, by their names in T.81.
SOF0, SOF1, SOF2, DHT, SOS, DQT, DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD
APP0, APP1, APP2, APP14, COM = 0xE0, 0xE1, 0xE2, 0xEE, 0xFE
START, END = b"\xff\xd8", b"\xff\xd9"


def segment(code, content):
    return bytes((0xFF, code)) + (2 + len(content)).to_bytes(2) + content


def huffman_table(slot, counts, symbols):
    """`counts` are those of the codes of each length, from 1 bit up. AC slots start at 0x10."""
    return bytes((slot, *counts)).ljust(17, b"\0") + bytes(symbols)


class File(NamedTuple):
    """The code and content of each segment up to the first scan's header, and all that follows.

    A method that takes the code of a segment changes the first one that has it.
    """

    segments: list[tuple[int, bytes]]
    rest: bytes

    @classmethod
    def of(cls, data):
        segments, position = [], len(START)
        while not segments or segments[-1][0] != SOS:
            end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
            segments.append((data[position + 1], data[position + 4 : end]))
            position = end
        return cls(segments, data[position:])

    def __bytes__(self):
        return START + b"".join(segment(*each) for each in self.segments) + self.rest

    def content(self, code):
        return next(content for other, content in self.segments if other == code)

    def replacing(self, code, *segments):
        at = self.segments.index((code, self.content(code)))
        return File([*self.segments[:at], *segments, *self.segments[at + 1 :]], self.rest)

    def setting(self, code, at, *values):
        content = bytearray(self.content(code))
        content[at : at + len(values)] = values
        return self.replacing(code, (code, bytes(content)))

    def adding(self, code, *contents):
        """With more segments before the scan's header."""
        return self.replacing(SOS, *((code, each) for each in contents), self.segments[-1])

    def ending(self, rest):
        return File(self.segments, rest)
