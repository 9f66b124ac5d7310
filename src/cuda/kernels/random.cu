// Random masks from Philox4x32-10 (Salmon et al., 2011): the bits are a function of key and place.

struct Bits {
  unsigned at[4];
};

__device__ inline Bits philox(unsigned long long key, unsigned long long counter) {
  unsigned key0 = key, key1 = key >> 32;
  Bits bits = {{(unsigned)counter, (unsigned)(counter >> 32), 0, 0}};
  EACH(round, 10) {
    unsigned long long low = 0xD2511F53ull * bits.at[0], high = 0xCD9E8D57ull * bits.at[2];
    bits = {{(unsigned)(high >> 32) ^ bits.at[1] ^ key0, (unsigned)high,
             (unsigned)(low >> 32) ^ bits.at[3] ^ key1, (unsigned)low}};
    key0 += 0x9E3779B9, key1 += 0xBB67AE85;
  }
  return bits;
}

// A thread takes four elements, and drops those whose bits are below `least`. A graph's key is
// `live`, in memory that changes between replays.
KERNEL dropout(const float* x, float* y, long long size, long long key, const long long* live,
               long long least, float scale) {
  long long first = 4 * thread_index();
  if (first >= size) return;
  Bits bits = philox(live ? *live : key, thread_index());
  if (first + 4 <= size && fit_wide_packs(x, y)) {
    Pack<4> values = *(const Pack<4>*)(x + first);
    EACH(k, 4) values.at[k] *= bits.at[k] < least ? 0 : scale;
    *(Pack<4>*)(y + first) = values;
  } else {
    EACH(k, 4) if (first + k < size) y[first + k] = x[first + k] * (bits.at[k] < least ? 0 : scale);
  }
}
