// The loops that move data: a block reads from up to 8 places, reduces, and writes to up to 8.
#pragma once
#include "layout.cuh"

// In shared memory, where it can be indexed at run time.
struct Transfer {
    u64 from[MAX_RANKS], to[MAX_RANKS];
    u64 count;
    u32 sources, targets;
    u32 reduction;
    u32 divisor;  // Above 1 in the step that completes an average.
};

struct Half { u16 bits; };
struct BFloat { u16 bits; };

// How a type is widened for arithmetic, and stored again.
template <class T> struct Number {
    typedef T Wide;
    static DEVICE Wide widen(T value) { return value; }
    static DEVICE T narrow(Wide value) { return value; }
};
template <> struct Number<Half> {
    typedef float Wide;
    static DEVICE float widen(Half value) { return f16_to_float(value.bits); }
    static DEVICE Half narrow(float value) { return {float_to_f16(value)}; }
};
template <> struct Number<BFloat> {
    typedef float Wide;
    static DEVICE float widen(BFloat value) { return bit_cast<float>(u32(value.bits) << 16); }
    static DEVICE BFloat narrow(float value) { return {float_to_bf16(value)}; }
};

// Signed overflow is undefined in C++, and must wrap here.
template <class W> struct Wrapping { typedef W Type; };
template <> struct Wrapping<int> { typedef u32 Type; };
template <> struct Wrapping<i64> { typedef u64 Type; };

template <class W, int N> DEVICE void fold(W (&total)[N], const W (&next)[N], u32 reduction) {
    typedef typename Wrapping<W>::Type A;
    if (reduction == PROD) {
        for (int i = 0; i < N; i++) total[i] = W(A(total[i]) * A(next[i]));
    } else if (reduction == MAX) {
        for (int i = 0; i < N; i++) total[i] = next[i] > total[i] || next[i] != next[i] ? next[i] : total[i];
    } else if (reduction == MIN) {
        for (int i = 0; i < N; i++) total[i] = next[i] < total[i] || next[i] != next[i] ? next[i] : total[i];
    } else {
        for (int i = 0; i < N; i++) total[i] = W(A(total[i]) + A(next[i]));
    }
}

template <class T> struct Values {
    static constexpr int COUNT = sizeof(Pack) / sizeof(T);
    typedef typename Number<T>::Wide Wide;
    struct Narrow { T value[COUNT]; };
    Wide value[COUNT];

    static DEVICE Values of(const Pack& pack) {
        Narrow narrow = bit_cast<Narrow>(pack);
        Values values;
        for (int i = 0; i < COUNT; i++) values.value[i] = Number<T>::widen(narrow.value[i]);
        return values;
    }

    DEVICE Pack pack() const {
        Narrow narrow;
        for (int i = 0; i < COUNT; i++) narrow.value[i] = Number<T>::narrow(value[i]);
        return bit_cast<Pack>(narrow);
    }
};

// The address bits in which the transfer's places differ from its first source.
DEVICE u32 skew(const Transfer& t) {
    u32 bits = 0;
#pragma unroll 1
    for (u32 s = 1; s < t.sources; s++) bits |= u32(t.from[s] ^ t.from[0]);
#pragma unroll 1
    for (u32 d = 0; d < t.targets; d++) bits |= u32(t.to[d] ^ t.from[0]);
    return bits % sizeof(Pack);
}

// The bytes that 16-byte accesses can move: from `begin` up to `end`.
struct Body { u64 begin, end; };

DEVICE Body aligned_body(const Transfer& t, u64 bytes) {
    u64 head = -t.from[0] % sizeof(Pack);
    if (skew(t) != 0 || head > bytes) return {bytes, bytes};
    return {head, bytes - (bytes - head) % sizeof(Pack)};
}

// Everything outside the body, one element at a time.
template <class T> DEVICE void reduce_edges(const Transfer& t, Body body) {
    typedef typename Number<T>::Wide Wide;
    u64 skipped = body.end - body.begin;
#pragma unroll 1
    for (u64 i = threadIdx.x * sizeof(T); i < t.count * sizeof(T) - skipped; i += blockDim.x * sizeof(T)) {
        u64 at = i < body.begin ? i : i + skipped;
        Wide total[1] = {Number<T>::widen(*element<T>(t.from[0] + at))};
#pragma unroll 1
        for (u32 s = 1; s < t.sources; s++) {
            Wide next[1] = {Number<T>::widen(*element<T>(t.from[s] + at))};
            fold(total, next, t.reduction);
        }
        if (t.divisor > 1) total[0] = Wide(total[0] / Wide(t.divisor));
#pragma unroll 1
        for (u32 d = 0; d < t.targets; d++) *element<T>(t.to[d] + at) = Number<T>::narrow(total[0]);
    }
}

// A thread loads WIDTH packs from each of DEPTH sources before it uses any, which keeps enough
// bytes in flight to fill the memory system from one block per multiprocessor.
template <class T, int WIDTH, int DEPTH> DEVICE void reduce_body(const Transfer& t, Body body) {
    const u32 row = blockDim.x * sizeof(Pack);
#pragma unroll 1
    for (u64 at = body.begin + threadIdx.x * sizeof(Pack); at < body.end; at += WIDTH * row) {
        // Rows past the end load the first row again, and are not stored.
        u32 offset[WIDTH];
#pragma unroll
        for (int w = 0; w < WIDTH; w++) offset[w] = at + w * row < body.end ? w * row : 0;
        Values<T> total[WIDTH] = {};
#pragma unroll 1
        for (u32 first = 0; first < t.sources; first += DEPTH) {
            Pack loaded[DEPTH][WIDTH] = {};
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (first + d >= t.sources) continue;
#pragma unroll
                for (int w = 0; w < WIDTH; w++) loaded[d][w] = load_pack(t.from[first + d] + at + offset[w]);
            }
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (first + d >= t.sources) continue;
#pragma unroll
                for (int w = 0; w < WIDTH; w++) {
                    Values<T> next = Values<T>::of(loaded[d][w]);
                    if (d == 0 && first == 0) total[w] = next;
                    else fold(total[w].value, next.value, t.reduction);
                }
            }
        }
        Pack result[WIDTH];
#pragma unroll
        for (int w = 0; w < WIDTH; w++) {
            if constexpr (typename Values<T>::Wide(0.5) != 0) {
                if (t.divisor > 1) for (auto& value : total[w].value) value /= t.divisor;
            }
            result[w] = total[w].pack();
        }
#pragma unroll 1
        for (u32 d = 0; d < t.targets; d++) {
#pragma unroll
            for (int w = 0; w < WIDTH; w++) {
                if (w == 0 || offset[w] != 0) store_pack(t.to[d] + at + offset[w], result[w]);
            }
        }
    }
}

template <class T, int WIDTH, int DEPTH> DEVICE void reduce_as(const Transfer& t) {
    u64 bytes = t.count * sizeof(T);
    // Integer division is a long routine, so averages of integers stay out of the unrolled loop.
    bool divides_integers = typename Number<T>::Wide(0.5) == 0 && t.divisor > 1;
    Body body = divides_integers ? Body{bytes, bytes} : aligned_body(t, bytes);
    reduce_body<T, WIDTH, DEPTH>(t, body);
    reduce_edges<T>(t, body);
}

// Sources are combined in order, so ranks that compute the same element get the same bits.
DEVICE_CALL void reduce(const Transfer& t, u32 type) {
    switch (type) {
        case F32: return reduce_as<float, 4, 2>(t);
        case F16: return reduce_as<Half, 2, 4>(t);
        case BF16: return reduce_as<BFloat, 2, 4>(t);
        case I32: return reduce_as<int, 4, 2>(t);
        case I64: return reduce_as<i64, 4, 2>(t);
        case F64: return reduce_as<double, 2, 2>(t);
        case U32: return reduce_as<u32, 2, 2>(t);
        case U64: return reduce_as<u64, 2, 2>(t);
        case I8: return reduce_as<signed char, 1, 2>(t);
        case U8: return reduce_as<u8, 1, 2>(t);
    }
}

template <class T> DEVICE void copy_elements(const Transfer& t, u64 begin, u64 end) {
#pragma unroll 1
    for (u64 at = begin + threadIdx.x * sizeof(T); at < end; at += blockDim.x * sizeof(T)) {
        T value = *element<T>(t.from[0] + at);
#pragma unroll 1
        for (u32 d = 0; d < t.targets; d++) *element<T>(t.to[d] + at) = value;
    }
}

// Copies `count` bytes from the one source to every target.
DEVICE_CALL void copy(const Transfer& t) {
    constexpr int WIDTH = 8;
    const u32 row = blockDim.x * sizeof(Pack);
    Body body = aligned_body(t, t.count);
#pragma unroll 1
    for (u64 at = body.begin + threadIdx.x * sizeof(Pack); at < body.end; at += WIDTH * row) {
        Pack loaded[WIDTH] = {};
#pragma unroll
        for (int w = 0; w < WIDTH; w++) {
            if (at + w * row < body.end) loaded[w] = load_pack(t.from[0] + at + w * row);
        }
#pragma unroll 1
        for (u32 d = 0; d < t.targets; d++) {
#pragma unroll
            for (int w = 0; w < WIDTH; w++) {
                if (at + w * row < body.end) store_pack(t.to[d] + at + w * row, loaded[w]);
            }
        }
    }
    if ((skew(t) | t.from[0] | t.count) % sizeof(u32) == 0) {
        copy_elements<u32>(t, 0, body.begin);
        copy_elements<u32>(t, body.end, t.count);
    } else {
        copy_elements<u8>(t, 0, body.begin);
        copy_elements<u8>(t, body.end, t.count);
    }
}

// One step of a ring over a 16-bit type, whose partial results travel as f32. The first source
// is this rank's input, and the second, if any, the partial result; slabs are always aligned.
template <class T> DEVICE void accumulate_as(const Transfer& t, bool completes) {
    typedef Values<T> V;
    struct Partial { Pack half[2]; };
    bool aligned = (t.from[0] | t.to[0]) % sizeof(Pack) == 0;
    u64 body = aligned ? t.count - t.count % V::COUNT : 0;
#pragma unroll 1
    for (u64 i = threadIdx.x * V::COUNT; i < body; i += blockDim.x * V::COUNT) {
        V total = V::of(load_pack(t.from[0] + i * sizeof(T)));
        if (t.sources > 1) {
            u64 at = t.from[1] + i * sizeof(float);
            Partial partial = {{load_pack(at), load_pack(at + sizeof(Pack))}};
            fold(total.value, bit_cast<V>(partial).value, t.reduction);
        }
        if (completes) {
            if (t.divisor > 1) for (float& value : total.value) value /= t.divisor;
            store_pack(t.to[0] + i * sizeof(T), total.pack());
            store_pack(t.to[1] + i * sizeof(T), total.pack());
        } else {
            Partial partial = bit_cast<Partial>(total);
            store_pack(t.to[0] + i * sizeof(float), partial.half[0]);
            store_pack(t.to[0] + i * sizeof(float) + sizeof(Pack), partial.half[1]);
        }
    }
#pragma unroll 1
    for (u64 i = body + threadIdx.x; i < t.count; i += blockDim.x) {
        float total[1] = {Number<T>::widen(*element<T>(t.from[0] + i * sizeof(T)))};
        if (t.sources > 1) {
            float partial[1] = {*element<float>(t.from[1] + i * sizeof(float))};
            fold(total, partial, t.reduction);
        }
        if (completes) {
            T result = Number<T>::narrow(t.divisor > 1 ? total[0] / t.divisor : total[0]);
            *element<T>(t.to[0] + i * sizeof(T)) = result;
            *element<T>(t.to[1] + i * sizeof(T)) = result;
        } else {
            *element<float>(t.to[0] + i * sizeof(float)) = total[0];
        }
    }
}

DEVICE_CALL void accumulate(const Transfer& t, u32 type, bool completes) {
    if (type == F16) accumulate_as<Half>(t, completes);
    else accumulate_as<BFloat>(t, completes);
}
