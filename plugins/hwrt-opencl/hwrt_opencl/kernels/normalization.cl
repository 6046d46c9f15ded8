// One group for each row, whose values its work-items take in turns.

#define EACH_OF_ROW for (long i = get_local_id(0); i < length; i += LANES)

// x is (outer, length, inner), and a row runs along the middle axis.
KERNEL softmax(long length, long inner, long wants_log, global const float *x, global float *out) {
    local float shared[LANES];
    long first = get_group_id(0) / inner * length * inner + get_group_id(0) % inner;
    float largest = -INFINITY, ones = 0, others = 0;
    EACH_OF_ROW largest = fmax(largest, x[first + i * inner]);
    largest = group_max(largest, shared);
    EACH_OF_ROW {  // Weights of 1 are counted apart, since they would swallow the small ones.
        float shifted = x[first + i * inner] - largest;
        ones += shifted == 0, others += shifted == 0 ? 0 : exp(shifted);
    }
    ones = group_sum(ones, shared), others = group_sum(others, shared);
    float total = ones + others, log_total = log1p(others + (ones - 1));
    EACH_OF_ROW {
        float shifted = x[first + i * inner] - largest;
        out[first + i * inner] = wants_log ? shifted - log_total : exp(shifted) / total;
    }
}

// LayerNorm if it `centres`, and else RmsNorm. `weight` and `bias` may be null.
KERNEL normalize_rows(long length, long centres, float eps, global const float *x, Bytes weight,
                      int weight_dtype, Bytes bias, int bias_dtype, global float *out) {
    local float shared[LANES];
    long first = get_group_id(0) * length;
    float total = 0, squares = 0;
    EACH_OF_ROW total += centres ? x[first + i] : 0;
    float mean = group_sum(total, shared) / length;
    EACH_OF_ROW squares += (x[first + i] - mean) * (x[first + i] - mean);
    float deviation = sqrt(group_sum(squares, shared) / length + eps);
    EACH_OF_ROW {
        float y = (x[first + i] - mean) / deviation;
        y = weight ? y * load_float(weight, weight_dtype, i) : y;
        out[first + i] = bias ? y + load_float(bias, bias_dtype, i) : y;
    }
}
