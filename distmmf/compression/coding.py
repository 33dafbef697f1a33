"""Lists of whole numbers as bytes, close to their entropy. docs/compress.md describes the format."""

import struct
import zlib

import numpy as np

from distmmf.kernels.compression.tokens import join_numbers, split_numbers

BLOCK = 128
"""A block of tokens that are all below 16 is packed two to a byte, as a Huffman code spends a bit on each byte."""
_SAMPLE_BYTES = 2**13
_HEADER = struct.Struct("<QQQ")
_RAW_DEFLATE = -15


def encode(*lists: np.ndarray) -> np.ndarray:
    """One uint8 array from arrays of numbers from 0 to below 2⁵⁶."""
    return np.frombuffer(b"".join(map(_encode_list, lists)), np.uint8)


def decode(coded: np.ndarray) -> list[np.ndarray]:
    """The flat int64 arrays that `encode` was given. Any other bytes raise `ValueError`."""
    rest, lists = coded.tobytes(), []
    try:
        while rest:
            count, token_bytes, bit_bytes = _HEADER.unpack_from(rest)
            bits_start = _HEADER.size + token_bytes
            tokens, low_bits = rest[_HEADER.size : bits_start], rest[bits_start : bits_start + bit_bytes]
            lists.append(_decode_list(count, _inflate(tokens), _inflate(low_bits)))
            rest = rest[bits_start + bit_bytes :]
    except (struct.error, zlib.error) as error:
        raise ValueError(f"its numbers cannot be decoded: {error}") from None
    return lists


def zigzag(numbers: np.ndarray) -> np.ndarray:
    """0, −1, 1, −2, … as 0, 1, 2, 3, …"""
    numbers = numbers.astype(np.int64, copy=False)
    return numbers << 1 ^ numbers >> 63


def unzigzag(numbers: np.ndarray) -> np.ndarray:
    return numbers >> 1 ^ -(numbers & 1)


def require(holds: object, fault: str) -> None:
    """Refuse decoded numbers that do not fit together. The kernels check no index."""
    if not holds:
        raise ValueError(fault)


def _encode_list(numbers: np.ndarray) -> bytes:
    numbers = np.ascontiguousarray(numbers, np.int64).reshape(-1)
    blocks = np.zeros((-(-len(numbers) // BLOCK), BLOCK), np.uint8)
    low_bits = np.empty(7 * len(numbers), np.uint8)
    low_bits = low_bits[: split_numbers(numbers, blocks.reshape(-1), low_bits)]
    is_packed = blocks.max(axis=1) < 16
    packed = blocks[is_packed]
    tokens = _deflate(is_packed, packed[:, ::2] << 4 | packed[:, 1::2], blocks[~is_packed])
    bits = _deflate(low_bits)
    return _HEADER.pack(len(numbers), len(tokens), len(bits)) + tokens + bits


def _decode_list(count: int, tokens: np.ndarray, low_bits: np.ndarray) -> np.ndarray:
    length = -(-count // BLOCK)
    require(length <= len(tokens), "a list of numbers is cut short")
    is_packed, blocks = tokens[:length] > 0, np.empty((length, BLOCK), np.uint8)
    packed, others = np.split(tokens[length:], [is_packed.sum() * BLOCK // 2])
    blocks[is_packed] = np.stack([packed >> 4, packed & 15], axis=1).reshape(-1, BLOCK)
    blocks[~is_packed] = others.reshape(-1, BLOCK)
    numbers = np.empty(count, np.int64)
    require(join_numbers(blocks.reshape(-1)[:count], low_bits, numbers), "a list's tokens and bits disagree")
    return numbers


def _deflate(*parts: np.ndarray) -> bytes:
    """Matching repeats shrinks a regular matrix a hundredfold, but swells any other. A sample decides."""
    texts = [part.tobytes() for part in parts if part.size]
    if not texts:
        return b""
    longest = max(texts, key=len)
    sample = longest[max(0, (len(longest) - _SAMPLE_BYTES) // 2) :][:_SAMPLE_BYTES]
    strategies = zlib.Z_HUFFMAN_ONLY, zlib.Z_DEFAULT_STRATEGY
    return _deflate_by(min(strategies, key=lambda strategy: len(_deflate_by(strategy, [sample]))), texts)


def _deflate_by(strategy: int, texts: list[bytes]) -> bytes:
    """Each text begins a block, and so gets a Huffman code of its own."""
    deflater = zlib.compressobj(level=3, wbits=_RAW_DEFLATE, strategy=strategy)
    return (
        b"".join(deflater.compress(text) + deflater.flush(zlib.Z_BLOCK) for text in texts) + deflater.flush()
    )


def _inflate(coded: bytes) -> np.ndarray:
    return np.frombuffer(coded and zlib.decompress(coded, _RAW_DEFLATE), np.uint8)
