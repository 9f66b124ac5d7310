// SGD over many tensors in one launch. The table travels as a parameter, so nothing is uploaded.

struct Update {
  float* value;
  const float* gradient;
  float* velocity;  // Null without momentum.
  long long size;
  long long first_block;
};

struct Updates {
  Update at[64];
};

// Each block takes `span` consecutive elements of one tensor.
KERNEL sgd(Updates updates, int count, int span, float lr, float momentum, float dampening,
           float weight_decay, int nesterov, float grad_scale) {
  int low = 0, high = count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (updates.at[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  Update u = updates.at[low];
  long long start = (blockIdx.x - u.first_block) * span;
  for (long long i = start + threadIdx.x; i < start + span && i < u.size; i += blockDim.x) {
    float value = u.value[i];
    float step = u.gradient[i] * grad_scale + weight_decay * value;
    if (u.velocity) {
      float velocity = momentum * u.velocity[i] + (1 - dampening) * step;
      u.velocity[i] = velocity;
      step = nesterov ? step + momentum * velocity : velocity;
    }
    u.value[i] = value - lr * step;
  }
}
