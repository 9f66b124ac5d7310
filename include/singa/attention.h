/* Attention of one head, in tiles that stay in the cache. Nothing as large as the scores is stored.

   A tile of scores has a row for each key and a column for each query. So a query is a lane of the
   vectors, softmax needs no sum across lanes, and keys and values are never transposed. Forward,
   each query keeps the largest score so far, and rescales its sums when that grows. Backward
   computes the scores again. */
#pragma once
#include "singa/elementary.h"
#include "singa/products.h"

#define SINGA_QUERIES 64 /* The most columns of a tile. */
#define SINGA_KEYS 96    /* Its rows. */

typedef struct {
  const singa_products *products;
  ssize_t queries, keys, width, value_width;
  ssize_t tile; /* How many queries go together. */
  int causal, drops;
  float scale, gain;
  uint32_t key_low, key_high, least_kept;
} singa_attending;

/* The matrices have a row for each position. `statistics` has each query's largest score and
   1 / its sum of exponentials. `number` is that of the first query among those of all heads. */
typedef struct {
  singa_matrix q, k, v, y, bias, dy, dq;
  float *statistics;
  uint32_t number;
} singa_head;

SINGA_INLINE ssize_t singa_strips(ssize_t columns) {
  return (columns + SINGA_STRIP - 1) / SINGA_STRIP * SINGA_STRIP;
}

/* Floats, for the gradients of one head's keys and values. */
static ssize_t singa_key_sums(const singa_attending *how) {
  return how->keys * (singa_strips(how->width) + singa_strips(how->value_width));
}

/* Floats, for one thread. */
static ssize_t singa_attention_scratch(const singa_attending *how) {
  ssize_t widths = singa_strips(how->width) + singa_strips(how->value_width);
  return (3 * SINGA_QUERIES + how->keys) * widths + 2 * SINGA_KEYS * SINGA_QUERIES;
}

/* A matrix of scratch memory, whose rows are whole strips. */
SINGA_INLINE singa_matrix singa_take(float **scratch, ssize_t rows, ssize_t columns) {
  singa_matrix m = {*scratch, singa_strips(columns), 1};
  *scratch += rows * m.row;
  return m;
}

SINGA_INLINE void singa_clear(singa_matrix m, ssize_t rows) {
  memset(m.values, 0, rows * m.row * sizeof(float));
}

/* A copy in scratch memory, with zeros to the end of its rows. */
SINGA_INLINE singa_matrix singa_fetch(float **scratch, singa_matrix from, ssize_t rows,
                                      ssize_t columns, float factor) {
  singa_matrix m = singa_take(scratch, rows, columns);
  if (m.row != columns) singa_clear(m, rows);
  singa_copy_matrix(from, m, rows, columns, factor);
  return m;
}

/* How many keys the queries before `stop` see. */
SINGA_INLINE ssize_t singa_keys_seen(const singa_attending *how, ssize_t stop) {
  return how->causal ? stop + how->keys - how->queries : how->keys;
}

/* Dropout's hash is that of singa/backend/attention.py. */
SINGA_INLINE uint32_t singa_mixed(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

SINGA_INLINE void singa_seed(const singa_attending *how, uint32_t number, uint32_t *seeds) {
  for (uint32_t i = 0; i < SINGA_QUERIES; i++)
    seeds[i] = singa_mixed(singa_mixed((number + i) ^ how->key_low) + how->key_high);
}

SINGA_INLINE void singa_drop(const singa_attending *how, const uint32_t *seeds, ssize_t key,
                             float *restrict row, ssize_t lanes) {
  uint32_t step = (uint32_t)key * 0x9E3779B9u, least = how->least_kept;
  float gain = how->gain;
  for (ssize_t i = 0; i < lanes; i++) row[i] *= singa_mixed(seeds[i] + step) < least ? 0 : gain;
}

/* The scores of `rows` keys from `key`, for `count` queries from `query`. */
SINGA_INLINE void singa_score(const singa_attending *how, const singa_head *head, singa_matrix k,
                              singa_matrix q, singa_matrix scores, ssize_t key, ssize_t rows,
                              ssize_t query, ssize_t count) {
  how->products->multiply_tiles(k, q, scores, rows, scores.row, how->width, 0);
  for (ssize_t j = 0; j < rows; j++) {
    float *restrict row = scores.values + j * scores.row;
    if (head->bias.values) {
      const float *bias = singa_from(head->bias, query, key + j).values;
      if (head->bias.row)
        for (ssize_t i = 0; i < count; i++) row[i] += bias[i * head->bias.row];
      else
        for (ssize_t i = 0; i < count; i++) row[i] += *bias;
    }
    ssize_t blind = how->causal ? key + j - query - (how->keys - how->queries) : 0;
    for (ssize_t i = 0; i < blind; i++) row[i] = -INFINITY;
  }
}

/* The tile of queries that starts at `query`. `fetched` says whose values `scratch` has already. */
static SINGA_WIDE void singa_attend(const singa_attending *how, const singa_head *head,
                                    ssize_t query, float *scratch, const float **fetched) {
  ssize_t count = singa_min(how->tile, how->queries - query), lanes = singa_strips(count);
  ssize_t seen = singa_keys_seen(how, query + count), width = how->value_width;
  /* Far-apart rows would evict each other as they are read down. */
  singa_matrix v = singa_take(&scratch, how->keys, width);
  if (*fetched != head->v.values) singa_copy_matrix(head->v, v, how->keys, width, 1);
  *fetched = head->v.values;
  singa_matrix from = singa_transposed(singa_from(head->q, query, 0));
  singa_matrix q = singa_fetch(&scratch, from, how->width, count, how->scale);
  singa_matrix y = singa_take(&scratch, width, count);
  singa_matrix scores = singa_take(&scratch, SINGA_KEYS, count);
  float top[SINGA_QUERIES], base[SINGA_QUERIES], total[SINGA_QUERIES], shrink[SINGA_QUERIES];
  uint32_t seeds[SINGA_QUERIES];
  singa_seed(how, head->number + query, seeds);
  singa_clear(y, width);
  for (ssize_t i = 0; i < lanes; i++) top[i] = -INFINITY, base[i] = total[i] = 0;
  for (ssize_t key = 0; key < seen; key += SINGA_KEYS) {
    ssize_t rows = singa_min(SINGA_KEYS, seen - key);
    singa_score(how, head, singa_from(head->k, key, 0), q, scores, key, rows, query, count);
    for (ssize_t i = 0; i < lanes; i++) shrink[i] = top[i];
    for (ssize_t j = 0; j < rows; j++) {
      const float *row = scores.values + j * lanes;
      for (ssize_t i = 0; i < lanes; i++) top[i] = row[i] > top[i] ? row[i] : top[i];
    }
    for (ssize_t i = 0; i < lanes; i++) {
      base[i] = top[i] == -INFINITY ? 0 : top[i];
      shrink[i] = singa_decay(shrink[i] - base[i]);
      total[i] *= shrink[i];
    }
    for (ssize_t j = 0; j < rows; j++) {
      float *restrict row = scores.values + j * lanes;
      if (key + j < count) { /* The tile before this one comes next. */
        singa_prefetch(singa_from(head->y, query + key + j, 0).values, width);
        singa_prefetch(singa_from(head->q, query + key + j - how->tile, 0).values, how->width);
      }
      for (ssize_t i = 0; i < lanes; i++) total[i] += row[i] = singa_decay(row[i] - base[i]);
      if (how->drops) singa_drop(how, seeds, key + j, row, lanes);
    }
    for (ssize_t d = 0; key && d < width; d++)
      for (ssize_t i = 0; i < lanes; i++) y.values[d * lanes + i] *= shrink[i];
    singa_matrix values = singa_transposed(singa_from(v, key, 0));
    how->products->multiply_tiles(values, scores, y, width, lanes, rows, 1);
  }
  for (ssize_t i = 0; i < lanes; i++) total[i] = total[i] == 0 ? 0 : 1 / total[i];
  for (ssize_t d = 0; d < width; d++)
    for (ssize_t i = 0; i < lanes; i++) y.values[d * lanes + i] *= total[i];
  singa_copy_matrix(singa_transposed(y), singa_from(head->y, query, 0), count, width, 1);
  for (ssize_t i = 0; i < count; i++) {
    head->statistics[2 * (query + i)] = base[i];
    head->statistics[2 * (query + i) + 1] = total[i];
  }
}

/* The keys and values of one key head, in scratch memory, and their gradients so far. */
typedef struct {
  singa_matrix k, v, dk, dv;
  float *rest;
} singa_keys;

static SINGA_WIDE void singa_fetch_keys(const singa_attending *how, const singa_head *head,
                                        float *scratch, float *sums, singa_keys *keys) {
  keys->k = singa_fetch(&scratch, head->k, how->keys, how->width, 1);
  keys->v = singa_fetch(&scratch, head->v, how->keys, how->value_width, 1);
  singa_clear(keys->dk = singa_take(&sums, how->keys, how->width), how->keys);
  singa_clear(keys->dv = singa_take(&sums, how->keys, how->value_width), how->keys);
  keys->rest = scratch;
}

/* dk and dv of `rows` keys from `key`. `sums` has those of each part of the queries, in turn. */
static SINGA_WIDE void singa_store_keys(const singa_attending *how, float *sums, ssize_t parts,
                                        ssize_t key, ssize_t rows, singa_matrix dk,
                                        singa_matrix dv) {
  for (int is_value = 0; is_value < 2; is_value++) {
    ssize_t width = is_value ? how->value_width : how->width;
    singa_matrix total = singa_from(singa_take(&sums, how->keys, width), key, 0);
    for (ssize_t part = 1; part < parts; part++) {
      const float *more = total.values + part * singa_key_sums(how);
      for (ssize_t i = 0; i < rows * total.row; i++) total.values[i] += more[i];
    }
    singa_copy_matrix(total, singa_from(is_value ? dv : dk, key, 0), rows, width, 1);
  }
}

/* dq of the tile of queries that starts at `query`, and its share of dk and dv. */
static SINGA_WIDE void singa_attend_grad(const singa_attending *how, const singa_head *head,
                                         const singa_keys *keys, ssize_t query) {
  ssize_t count = singa_min(how->tile, how->queries - query), lanes = singa_strips(count);
  ssize_t seen = singa_keys_seen(how, query + count), width = how->width, wide = how->value_width;
  float *scratch = keys->rest;
  singa_matrix q = singa_fetch(&scratch, singa_from(head->q, query, 0), count, width, how->scale);
  singa_matrix dy = singa_fetch(&scratch, singa_from(head->dy, query, 0), count, wide, 1);
  singa_matrix q_down = singa_fetch(&scratch, singa_transposed(q), width, count, 1);
  singa_matrix dy_down = singa_fetch(&scratch, singa_transposed(dy), wide, count, 1);
  singa_matrix y = singa_transposed(singa_from(head->y, query, 0));
  singa_matrix y_down = singa_fetch(&scratch, y, wide, count, 1);
  singa_matrix dq = singa_take(&scratch, width, count);
  singa_matrix weights = singa_take(&scratch, SINGA_KEYS, count);
  singa_matrix dscores = singa_take(&scratch, SINGA_KEYS, count);
  float base[SINGA_QUERIES] = {0}, share[SINGA_QUERIES] = {0}, mean[SINGA_QUERIES] = {0};
  uint32_t seeds[SINGA_QUERIES];
  singa_seed(how, head->number + query, seeds);
  singa_clear(dq, width);
  for (ssize_t i = 0; i < count; i++) {
    base[i] = head->statistics[2 * (query + i)];
    share[i] = head->statistics[2 * (query + i) + 1];
  }
  for (ssize_t d = 0; d < wide; d++)
    for (ssize_t i = 0; i < lanes; i++)
      mean[i] += dy_down.values[d * lanes + i] * y_down.values[d * lanes + i];
  for (ssize_t key = 0; key < seen; key += SINGA_KEYS) {
    ssize_t rows = singa_min(SINGA_KEYS, seen - key);
    singa_matrix k = singa_from(keys->k, key, 0), v = singa_from(keys->v, key, 0);
    singa_score(how, head, k, q_down, weights, key, rows, query, count);
    how->products->multiply_tiles(v, dy_down, dscores, rows, lanes, wide, 0);
    for (ssize_t j = 0; j < rows; j++) {
      float *restrict weight = weights.values + j * lanes;
      float *restrict dscore = dscores.values + j * lanes;
      if (how->drops) singa_drop(how, seeds, key + j, dscore, lanes);
      for (ssize_t i = 0; i < lanes; i++) {
        weight[i] = singa_decay(weight[i] - base[i]) * share[i];
        dscore[i] = weight[i] * (dscore[i] - mean[i]);
      }
      if (how->drops) singa_drop(how, seeds, key + j, weight, lanes);
    }
    singa_matrix dk = singa_from(keys->dk, key, 0), dv = singa_from(keys->dv, key, 0);
    how->products->multiply_tiles(weights, dy, dv, rows, dy.row, count, 1);
    how->products->multiply_tiles(dscores, q, dk, rows, q.row, count, 1);
    how->products->multiply_tiles(singa_transposed(k), dscores, dq, width, lanes, rows, 1);
  }
  singa_copy_matrix(singa_transposed(dq), singa_from(head->dq, query, 0), count, width, how->scale);
}
