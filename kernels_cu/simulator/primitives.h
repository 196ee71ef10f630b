// ../primitives.cuh for the simulator.
#pragma once

// Faster than a call of exp2f. Like the device's, it is within 2 units in the last place, and
// flushes to zero.
DEVICE float fast_exp2(float x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased integer part in the low bits
  const float floored = x < -127 ? -127 : x, within = floored > 128 ? 128 : floored;
  const float rounded = within + kRounder, f = within - (rounded - kRounder), f2 = f * f;
  // The Taylor series of 2^f, for f between -1/2 and 1/2.
  const float high = 9.6181291e-3f + 1.3333558e-3f * f + (1.5403530e-4f + 1.5252734e-5f * f) * f2;
  const float series = 1 + (0.69314718f * f + (0.24022651f + 5.5504109e-2f * f + high * f2) * f2);
  return series * bit_cast<float>(bit_cast<u32>(rounded) << 23);
}
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float fast_log2(float x) { return log2f(x); }
DEVICE float fast_tanh(float x) { return tanhf(x); }

DEVICE float widen(f16 value) {
  const u32 sign = u32(value.bits & 0x8000) << 16, rest = u32(value.bits & 0x7fff) << 13;
  // Multiplying moves the exponent's bias, and normalises a subnormal.
  const u32 magnitude = rest >= 0x0f800000 ? rest | 0x7f800000 : bit_cast<u32>(bit_cast<float>(rest) * 0x1p112f);
  return bit_cast<float>(sign | magnitude);
}

inline u32 f16_bits(float value) {
  const u32 bits = bit_cast<u32>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7fff;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  // Below 2^-14, adding one half leaves the rounded subnormal in the low bits.
  if (magnitude < 0x38800000) return sign | (bit_cast<u32>(fabsf(value) + 0.5f) & 0x7ff);
  return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

DEVICE u32 narrow_pair(f16, float low, float high) { return f16_bits(low) | f16_bits(high) << 16; }
DEVICE u32 narrow_pair(bf16, float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }

DEVICE u32 shifted_in(u32 word, u32 below, u32 bits) { return (u64(word) << 32 | below) << bits >> 32; }
DEVICE int count_bits(u32 word) { return __builtin_popcount(word); }

DEVICE void keep_packed(u32&) {}

template <class T> DEVICE T* advance(T* pointer, i64 bytes) { return reinterpret_cast<T*>(u64(pointer) + bytes); }

template <class Bits> DEVICE Bits* checked(Bits* at) {
  if (u64(at) % sizeof(Bits) != 0) cupy_losses_simulator::fail("misaligned address");
  return at;
}
template <class Bits> DEVICE Bits load_bits(const Bits* from, bool) { return *checked(from); }
template <class Bits> DEVICE void store_bits(Bits* to, Bits bits) { *checked(to) = bits; }

DEVICE void start_copy(void* shared, const void* global) {
  *checked(static_cast<uint4*>(shared)) = *checked(static_cast<const uint4*>(global));
}
DEVICE void finish_copies() {}

template <class T> T lane_exchange(const T& value, int mask) {
  struct Lane {
    T offered, received;
    int mask;
  } mine = {value, value, mask};
  cupy_losses_simulator::meet_warp(&mine, [](void* const* lanes) {
    for (int i = 0; i < 32; ++i) {
      if (!lanes[i]) cupy_losses_simulator::fail("a shuffle reads a lane that has exited");
    }
    for (int i = 0; i < 32; ++i) {
      Lane& lane = *static_cast<Lane*>(lanes[i]);
      lane.received = static_cast<Lane*>(lanes[i ^ lane.mask])->offered;
    }
  });
  return mine.received;
}

// One meeting of the warp, which then combines in the order that the device's shuffles do.
template <int kLanes, class T, class Combine> T lanes_reduce(T value, Combine combine) {
  struct Lane {
    T value;
    Combine combine;
  } mine = {value, combine};
  cupy_losses_simulator::meet_warp(&mine, [](void* const* lanes) {
    const auto lane = [&](int i) -> Lane& {
      if (!lanes[i]) cupy_losses_simulator::fail("a shuffle reads a lane that has exited");
      return *static_cast<Lane*>(lanes[i]);
    };
    for (int first = 0; first < 32; first += kLanes) {
      for (int distance = kLanes / 2; distance > 0; distance /= 2) {
        for (int i = first; i < first + distance; ++i) {
          lane(i).value = lane(i).combine(lane(i).value, lane(i + distance).value);
        }
      }
      for (int i = first + 1; i < first + kLanes; ++i) lane(i).value = lane(first).value;
    }
  });
  return mine.value;
}

DEVICE u64 load_acquire(const u64* from) { return __atomic_load_n(from, __ATOMIC_ACQUIRE); }
DEVICE u64 add_in_order(u64* to, u64 more) { return __atomic_fetch_add(to, more, __ATOMIC_ACQ_REL); }

DEVICE char* dynamic_shared() { return cupy_losses_simulator::running.shared; }

inline void cluster_arrive() { arrive(cupy_losses_simulator::Scope::kCluster); }
inline void cluster_wait() { wait(cupy_losses_simulator::Scope::kCluster); }
template <class T> DEVICE T* cluster_peer(T* local, int rank) {
  const auto offset = reinterpret_cast<const char*>(local) - dynamic_shared();
  return reinterpret_cast<T*>(cupy_losses_simulator::peer_shared(rank) + offset);
}
template <class T> DEVICE void store_to_peer(T* local, int rank, T value) { *cluster_peer(local, rank) = value; }
