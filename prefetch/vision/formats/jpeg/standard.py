"""Constants of the JPEG standard, ITU-T T.81."""

import numpy as np

# A marker is this byte and a code (table B.1).
MARKER = 0xFF
STUFFING = 0x00  # follows a 0xFF that is part of a scan's data
BASELINE_FRAME, EXTENDED_FRAME, PROGRESSIVE_FRAME = 0xC0, 0xC1, 0xC2
HUFFMAN_TABLES = 0xC4
FIRST_RESTART, RESTART_CODES = 0xD0, 8  # Restart markers take their codes in turn.
START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = 0xD8, 0xD9, 0xDA
QUANTIZATION_TABLES, RESTART_INTERVAL = 0xDB, 0xDD
FIRST_APPLICATION, LAST_APPLICATION, COMMENT = 0xE0, 0xEF, 0xFE

BLOCK = 8  # samples on each side of a block
FREQUENCIES = BLOCK * BLOCK  # a block's coefficients: first the DC, which is its mean, then the ACs
TABLE_SLOTS = 4  # for each kind of table: quantization, DC Huffman and AC Huffman (B.2.4)
MAX_CODE_LENGTH = 16  # in bits (B.2.4.2)
MAX_SYMBOLS = 256


def _zigzag_rank(frequency: int) -> tuple[int, int]:
    row, column = divmod(frequency, BLOCK)
    return row + column, row if (row + column) % 2 else column


# A file lists a block's frequencies along its diagonals, to and fro (figure A.6).
ZIGZAG = np.array(sorted(range(FREQUENCIES), key=_zigzag_rank), np.uint16)
