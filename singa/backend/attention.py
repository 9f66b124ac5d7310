"""Attention for NumPy and CuPy alike, a tile of queries at a time.

Arrays are (batch, heads, length, width). The query heads that share a key head are neighbours.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from singa.backend.settings import Attending

TILE = 128
_GOLDEN = np.uint32(0x9E3779B9)


def forward(xp: Any, q: Any, k: Any, v: Any, bias: Any, how: Attending) -> Any:
    y = xp.zeros((*q.shape[:3], v.shape[3]), np.float32)
    for rows, keys in _tiles(q, k, how):
        weights = _softmax(xp, _scores(xp, q, k, bias, how, rows, keys))
        y[:, :, rows] = _by_query_head(weights * _kept(xp, q, how, rows, keys), v[:, :, keys])
    return y


def backward(
    xp: Any, dy: Any, q: Any, k: Any, v: Any, bias: Any, how: Attending, bias_learns: bool
) -> tuple[Any, Any, Any, Any]:
    dq, dk, dv = (xp.zeros(each.shape, np.float32) for each in (q, k, v))
    dbias = xp.zeros(bias.shape, np.float32) if bias_learns else None
    for rows, keys in _tiles(q, k, how):
        weights = _softmax(xp, _scores(xp, q, k, bias, how, rows, keys))
        used = weights * _kept(xp, q, how, rows, keys)
        dv[:, :, keys] += _by_key_head(used, dy[:, :, rows], k.shape[1])
        dscores = used * _by_query_head(dy[:, :, rows], v[:, :, keys].swapaxes(2, 3))
        dscores -= weights * dscores.sum(3, keepdims=True)
        dq[:, :, rows] = _by_query_head(dscores, k[:, :, keys]) * how.scale
        dk[:, :, keys] += _by_key_head(dscores, q[:, :, rows], k.shape[1]) * how.scale
        if dbias is not None:
            axes = tuple(axis for axis, length in enumerate(bias.shape) if length == 1)
            _part(dbias, rows, keys)[...] += dscores.sum(axes, keepdims=True)
    return dq, dk, dv, dbias


def _tiles(q: Any, k: Any, how: Attending) -> Iterator[tuple[slice, slice]]:
    """Some queries, and the keys that any of them may see."""
    queries, keys = q.shape[2], k.shape[2]
    for start in range(0, queries, TILE):
        stop = min(start + TILE, queries)
        seen = stop + keys - queries if how.causal else keys
        if seen > 0:
            yield slice(start, stop), slice(0, seen)


def _part(bias: Any, rows: slice, keys: slice) -> Any:
    everything = slice(None)
    return bias[:, :, rows if bias.shape[2] > 1 else everything, keys]


def _scores(xp: Any, q: Any, k: Any, bias: Any, how: Attending, rows: slice, keys: slice) -> Any:
    scores = _by_query_head(q[:, :, rows], k[:, :, keys].swapaxes(2, 3)) * how.scale
    if bias is not None:
        scores += _part(bias, rows, keys)
    if not how.causal:
        return scores
    last = xp.arange(rows.start, rows.stop).reshape(-1, 1) + (k.shape[2] - q.shape[2])
    return xp.where(xp.arange(keys.stop) <= last, scores, -np.inf)


def _softmax(xp: Any, scores: Any) -> Any:
    """Zeros for a query that sees no key."""
    top = scores.max(3, keepdims=True)
    blind = top == -np.inf
    weights = xp.exp(scores - xp.where(blind, 0, top))
    return weights / xp.where(blind, 1, weights.sum(3, keepdims=True))


def _grouped(x: Any, key_heads: int) -> Any:
    """The rows of the query heads that share a key head, one after another."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, key_heads, heads // key_heads * rows, columns)


def _by_query_head(of_queries: Any, of_keys: Any) -> Any:
    product = _grouped(of_queries, of_keys.shape[1]) @ of_keys
    return product.reshape(*of_queries.shape[:3], of_keys.shape[3])


def _by_key_head(weights: Any, of_queries: Any, key_heads: int) -> Any:
    return _grouped(weights, key_heads).swapaxes(2, 3) @ _grouped(of_queries, key_heads)


def _kept(xp: Any, q: Any, how: Attending, rows: slice, keys: slice) -> Any:
    """Dropout's factors. Each is a hash of the key and its place, so no pass has to keep them."""
    if how.key is None:
        return np.float32(1)
    if how.key.live is None:
        low, high = np.uint32(how.key.bits % 2**32), np.uint32((how.key.bits >> 32) % 2**32)
    else:
        words = how.key.live.read().view(np.uint32)
        low, high = words[:1], words[1:2]
    batch, heads, queries, _ = q.shape
    numbers = xp.arange(batch * heads * queries, dtype=np.uint32).reshape(batch, heads, queries, 1)
    seeds = _mixed(_mixed(numbers[:, :, rows] ^ low) + high)
    bits = _mixed(seeds + xp.arange(keys.stop, dtype=np.uint32) * _GOLDEN)
    return (bits >= np.uint32(how.least_kept)) * np.float32(how.gain)


def _mixed(bits: Any) -> Any:
    """The finaliser of MurmurHash3."""
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))
