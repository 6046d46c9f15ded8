// RopeAngles and Rope.
#include "prelude.cuh"

// In double precision: at position 100,000 a float32 angle is off by up to 0.004.
KERNEL(rope_angles, 256) {
    const Tensor positions = operand(step, 0), frequencies = operand(step, 1), cosines = operand(step, 2),
                 sines = operand(step, 3);
    for (i64 i = thread_index(); i < cosines.size; i += thread_count()) {
        const double angle =
            (double)load_integer(positions, i / frequencies.size) * load(frequencies, i % frequencies.size);
        cosines.floats()[i] = (float)cos(angle), sines.floats()[i] = (float)sin(angle);
    }
}

enum { NEIGHBOURS, HEAD_DIM };  // options; the first pairs neighbours rather than halves

// A thread takes a pair.
KERNEL(rope, 256) {
    const Tensor x = operand(step, 0), cosines = operand(step, 1), sines = operand(step, 2),
                 out = operand(step, 3);
    const i64 half = cosines.shape[1];
    for (i64 pair = thread_index(); pair < x.size / 2; pair += thread_count()) {
        const i64 within = pair % half, angle = 2 * pair / x.shape[1] * half + within;
        const i64 first = step.options[NEIGHBOURS] ? 2 * pair : 2 * pair - within,
                  second = first + (step.options[NEIGHBOURS] ? 1 : half);
        const float a = load(x, first), b = load(x, second), c = load(cosines, angle), s = load(sines, angle);
        out.floats()[first] = a * c - b * s, out.floats()[second] = b * c + a * s;
    }
}

// For heads that are longer than what is rotated. A thread takes one value, and reads its partner if any.
KERNEL(partial_rope, 256) {
    const Tensor x = operand(step, 0), cosines = operand(step, 1), sines = operand(step, 2),
                 out = operand(step, 3);
    const i64 half = cosines.shape[1];
    for (i64 i = thread_index(); i < x.size; i += thread_count()) {
        const i64 d = i % step.options[HEAD_DIM], apart = step.options[NEIGHBOURS] ? 1 : half;
        float value = load(x, i);
        if (d < 2 * half) {
            const bool is_second = step.options[NEIGHBOURS] ? d % 2 : d >= half;
            const i64 angle =
                i / x.shape[1] * half + (step.options[NEIGHBOURS] ? d / 2 : d - is_second * half);
            const float partner = is_second ? load(x, i - apart) : -load(x, i + apart);
            value = value * load(cosines, angle) + partner * load(sines, angle);
        }
        out.floats()[i] = value;
    }
}
