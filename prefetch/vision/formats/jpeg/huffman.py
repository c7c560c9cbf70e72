"""Stage 2: turns bits into one block's coefficients (T.81, annexes C and F.2.2).

A block is a DC symbol, then AC symbols until its 63rd AC coefficient or an end-of-block symbol. A
symbol is written as its Huffman code. Its high four bits are a run of zero coefficients, and its
low four are a size: that many bits follow the code, and give the next coefficient. If the first of
them is 0, the coefficient is negative: their value less 2**size - 1.

Codes vary in length, so even a block that nobody wants must be walked through. That is quicker than
decoding it, as one lookup passes several symbols.
"""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import bits, load
from prefetch.vision.formats.jpeg.layout import LANES
from prefetch.vision.formats.jpeg.standard import FREQUENCIES, MAX_CODE_LENGTH, MAX_SYMBOLS, ZIGZAG
from prefetch.vision.formats.jpeg.words import as_word, read_big_endian, top_bits, trailing_zeros

NO_SUCH_CODE = 1 << 62  # in place of a position, and past the end of any data
MAX_BLOCK_BYTES = FREQUENCIES * 4 + 16  # what one block can read: 31 bits a symbol, and a lookahead

_LAST = FREQUENCIES - 1
_SIXTEEN_ZEROS = 0xF0  # Every other AC symbol of size 0 ends the block.

# A table starts with an entry for each value of the next `_LOOKUP_BITS` bits. It is 0 unless they
# hold a whole code and one more bit, for the sign. Otherwise it has, from its low end:
#   8 bits   the length of the code and the coefficient together
#   8 bits   how many frequencies it advances
#   16 bits  what to add to those bits, to get the coefficient
_LOOKUP_BITS = 10
# The rest serves longer codes, and is MAXCODE, VALPTR and HUFFVAL of figure F.16.
_LIMITS = 1 << _LOOKUP_BITS  # for each length, the first 16 bits that start a longer code
_OFFSETS = _LIMITS + MAX_CODE_LENGTH  # for each length, what turns a code into its symbol's place
_SYMBOLS = _OFFSETS + MAX_CODE_LENGTH
TABLE_SIZE = _SYMBOLS + MAX_SYMBOLS

# `skips[2**n + value]` sums up the symbols whose codes lie within n bits of that value, up to the
# end of a block. It is 0 if there is none. From its low end:
#   6 bits   their length
#   9 bits   how many frequencies they advance, where the end of a block counts as one
#   1 bit    whether they end the block
_SKIP_BITS = 12
SKIPS_SIZE = 2 << _SKIP_BITS
_ENDS_BLOCK = 1 << 9

# Where each coefficient goes in a group. A run that overshoots lands on the last, as in libjpeg.
# So does the end of a block, with a harmless 0.
_PLACES = np.pad(ZIGZAG, (0, FREQUENCIES), "edge") * np.uint16(LANES)


@inline
def _ends_block(symbol: int) -> bool:
    return symbol & 15 == 0 and symbol != _SIXTEEN_ZEROS


@inline
def _entry(code: int, length: int, symbol: int, sign_bit: int) -> int:
    size = symbol & 15
    advance = FREQUENCIES if _ends_block(symbol) else (symbol >> 4) + 1
    addend = -(code << size) - (0 if sign_bit else (1 << size) - 1)
    return (length + size) | advance << 8 | addend << 16


@helper
def build_table(definition: np.ndarray, table: np.ndarray) -> None:
    """Codes count up from 0, and gain a 0 bit for each step in length (annex C)."""
    for index in range(1 << _LOOKUP_BITS):
        table[index] = 0
    code = count = as_word(0)
    for length in range(1, MAX_CODE_LENGTH + 1):
        table[_OFFSETS + length - 1] = _SYMBOLS + count - code
        for _ in range(definition[length - 1]):
            symbol = table[_SYMBOLS + count] = as_word(definition[MAX_CODE_LENGTH + count])
            spare = _LOOKUP_BITS - length - 1
            for sign_bit in range(2 if spare >= 0 else 0):
                entry = _entry(code, length, symbol, sign_bit)
                entries = table[(2 * code + sign_bit) << spare :]
                for index in range(1 << spare):
                    entries[index] = entry
            code, count = code + 1, count + 1
        table[_LIMITS + length - 1] = code << (MAX_CODE_LENGTH - length)
        code <<= 1


@helper
def build_skips(definition: np.ndarray, skips: np.ndarray) -> None:
    """The sum for n bits is their first symbol, plus the sum for the bits that it leaves."""
    for index in range(SKIPS_SIZE):
        skips[index] = 0
    for known in range(1, _SKIP_BITS + 1):
        place, count = 1 << known, 0
        for length in range(1, known + 1):
            for _ in range(definition[length - 1]):
                symbol = as_word(definition[MAX_CODE_LENGTH + count])
                used, advance = length + (symbol & 15), (symbol >> 4) + 1
                left = max(known - used, 0)
                if _ends_block(symbol):
                    advance, left = _ENDS_BLOCK + 1, 0
                sums, rest, mask = skips[place:], skips[1 << left :], (1 << left) - 1
                for index in range(1 << (known - length)):
                    sums[index] = (used | advance << 6) + rest[np.uint64(index & mask)]
                place, count = place + (1 << (known - length)), count + 1


@inline
def _look_up(table: np.ndarray, window: int) -> Any:
    """The entry for the symbol that starts a window of bits. It is 0 if no code does."""
    entry = as_word(table[top_bits(window, _LOOKUP_BITS)])
    if entry != 0:
        return entry
    fitting = bits(load(table, _LIMITS, MAX_CODE_LENGTH) > top_bits(window, MAX_CODE_LENGTH))
    if fitting == 0:
        return 0
    length = trailing_zeros(fitting) + 1
    code, sign_bit = top_bits(window, length), top_bits(window, length + 1) & 1
    return _entry(code, length, as_word(table[table[_OFFSETS + length - 1] + code]), sign_bit)


@inline
def _coefficient(window: int, entry: int) -> Any:
    return np.int16(top_bits(window, entry) + (entry >> 16))


@inline
def _advance(stream: np.ndarray, position: int, window: int, entry: int) -> tuple[int, int]:
    """Pass an entry's bits. The window keeps at least 32 bits of the stream, and then zeros.

    The refill does not depend on the entry, so the processor loads it during the lookup.
    """
    following = read_big_endian(stream, (position >> 3) + 4) << (position & 7)
    # A length fits either mask. The second is the processor's own, so the shift need not wait.
    return position + (entry & 31), (window | top_bits(following, 32)) << (entry & 63)


@inline
def read_dc(stream: np.ndarray, position: int, table: np.ndarray) -> tuple[int, int, int]:
    """The position and window after a DC symbol, and its difference from the block before."""
    window = read_big_endian(stream, position >> 3) << (position & 7)
    entry = _look_up(table, window)
    if entry == 0:
        return NO_SUCH_CODE, 0, 0
    difference = _coefficient(window, entry)
    position, window = _advance(stream, position, window, entry)
    return position, window, difference


@inline
def read_acs(
    stream: np.ndarray, position: int, window: int, table: np.ndarray, block: np.ndarray
) -> int:
    """Write the AC coefficients to a lane of zeros. Returns the position after them, in bits."""
    rank = 0
    while rank < _LAST:
        entry = _look_up(table, window)
        if entry == 0:
            return NO_SUCH_CODE
        rank += entry >> 8 & 255
        block[_PLACES[np.uint64(rank)]] = _coefficient(window, entry)
        position, window = _advance(stream, position, window, entry)
    return position


@inline
def skip_acs(
    stream: np.ndarray, position: int, window: int, table: np.ndarray, skips: np.ndarray
) -> int:
    """The position after the AC coefficients."""
    rank, longest = 0, skips[1 << _SKIP_BITS :]
    while rank < _LAST:
        entry = as_word(longest[top_bits(window, _SKIP_BITS)])
        advance = entry >> 6
        # A full block has no end-of-block symbol, so the sum may include the next block's bits.
        if entry == 0 or rank + (advance & _ENDS_BLOCK - 1) > _LAST:
            entry = _look_up(table, window)
            if entry == 0:
                return NO_SUCH_CODE
            advance = entry >> 8 & 255
        rank += advance
        position, window = _advance(stream, position, window, entry)
    return position
