// One work-item for each value of the output. A walk leads to the output and then to each input, so
// broadcasting, views and casts are all this one kernel.

#ifdef INTEGERS

// Unsigned, since a signed overflow is undefined.
long times(long a, long b) { return (ulong)a * (ulong)b; }
long minus(long a, long b) { return (ulong)a - (ulong)b; }

long power(long a, long b) {
    long result = 1;
    for (; b > 0; b >>= 1, a = times(a, a)) result = b & 1 ? times(result, a) : result;
    return result;
}

long divide(long a, long b, bool wants_rest) {
    if (b == 0 || b == -1)  // The least long over -1 would trap.
        return wants_rest ? 0 : times(a, b);
    long rest = a % b, is_short = rest != 0 && (rest < 0) != (b < 0);
    return wants_rest ? rest + is_short * b : a / b - is_short;
}

long particular(int operation, long a, long b, long p) {
    switch (operation) {
    case Add: return (ulong)a + (ulong)b;
    case Subtract: return minus(a, b);
    case Multiply: return times(a, b);
    case Power: return power(a, b);
    case BitwiseAnd: return a & b;
    case BitwiseOr: return a | b;
    case BitwiseXor: return a ^ b;
    case Invert: return ~a;
    case Negative: return minus(0, a);
    case Abs: return a < 0 ? minus(0, a) : a;
    case Square: return times(a, a);
    default: return a;
    }
}

// For FloorDivide, `p` is the lowest integer of the result's dtype.
bool is_undefined(int operation, long a, long b, long p, long q) {
    if (operation == FloorDivide) return b == 0 || (b == -1 && a == p);
    return operation == Remainder ? b == 0 : operation == Power && b < 0;
}

#else

// Only a Cast to an integer is checked. The whole part must be in [p, q).
bool is_undefined(int operation, float a, float b, float p, float q) { return !(a - p > -1 && a < q); }

// As NumPy does it: the quotient follows from the exact remainder.
float divide(float a, float b, bool wants_rest) {
    float rest = fmod(a, b);
    if (b == 0) return wants_rest ? rest : a / b;
    bool is_short = rest != 0 && (rest < 0) != (b < 0);
    if (wants_rest) return is_short ? rest + b : rest;
    float quotient = isinf(a - rest) ? a / b : (a - rest) / b;
    return rint(quotient) - is_short;
}

float gate(float x) { return 1 / (1 + exp(-x)); }
float hard_gate(float x) { return (x < -3 ? 0 : x > 3 ? 6 : x + 3) / 6; }

float particular(int operation, float a, float b, float p) {
    switch (operation) {
    case Add: return a + b;
    case Subtract: return a - b;
    case Multiply: return a * b;
    case Divide: return a / b;
    case Power: return pow(a, b);
    case Negative: return -a;
    case Abs: return fabs(a);
    case Square: return a * a;
    case Floor: return floor(a);
    case Ceil: return ceil(a);
    case Round: return rint(a);
    case Reciprocal: return 1 / a;
    case Sqrt: return sqrt(a);
    case Rsqrt: return 1 / sqrt(a);
    case Exp: return exp(a);
    case Log: return log(a);
    case Tanh: return tanh(a);
    case Erf: return erf(a);
    case Sin: return sin(a);
    case Cos: return cos(a);
    case LeakyRelu: return a > 0 ? a : a * p;
    case Sigmoid: return gate(a);
    case Silu: return a * gate(a);
    case Softplus: return fmax(a, 0) + log1p(exp(-fabs(a)));
    case Elu: return a > 0 ? a : p * expm1(a);
    case Gelu:
        return a * (p != 0 ? gate(1.5957691216f * (a + 0.044715f * a * a * a)) : erfc(-a * M_SQRT1_2_F) / 2);
    case Hardsigmoid: return hard_gate(a);
    case Hardswish: return a * hard_gate(a);
    default: return a;
    }
}

#endif

// `p` and `q` are the brick's parameters. Each choice between two values keeps a NaN.
Number apply(int operation, Number a, Number b, Number p, Number q) {
    switch (operation) {
    case Maximum: return a > b || a != a ? a : b;
    case Minimum: return a < b || a != a ? a : b;
    case FloorDivide:
    case Remainder: return divide(a, b, operation == Remainder);
    case Equal: return a == b;
    case NotEqual: return a != b;
    case Less: return a < b;
    case LessEqual: return a <= b;
    case Greater: return a > b;
    case GreaterEqual: return a >= b;
    case LogicalAnd: return a != 0 && b != 0;
    case LogicalOr: return a != 0 || b != 0;
    case LogicalNot: return a == 0;
    case Sign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case Relu: return a < 0 ? 0 : a;
    case Clip: return a < p ? p : a > q ? q : a;
    default: return particular(operation, a, b, p);
    }
}

KERNEL map(int operation, Number p, Number q, Walk walk, global uchar *out, int out_dtype, Bytes a,
           int a_dtype, Bytes b, int b_dtype, Bytes condition, int condition_dtype, global Fault *fault,
           int node) {
    if (get_global_id(0) >= walk.count) return;
    long4 at = locate(&walk, get_global_id(0));
    Number x = load_number(a, a_dtype, at.s1), y = b ? load_number(b, b_dtype, at.s2) : 0;
    if (condition && load_float(condition, condition_dtype, at.s3) == 0) x = y;
    if (fault && is_undefined(operation, x, y, p, q)) report(fault, node);
    store_number(out, out_dtype, at.s0, apply(operation, x, y, p, q));
}
