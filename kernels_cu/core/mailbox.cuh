// Host memory, in which a kernel reports a bad value. interop/reports.py reads it.
#pragma once
#include "core/positions.cuh"

struct Mailbox {
  u64 finished;
  u64 state;  // of the report: 0 empty, 1 being written, 2 full
  u64 count;  // 1 more than a count that the host waits for
  u64* alarm;
  i64 message;  // which of the host's functions words the report
  u64 value;
  i64 bound, position, rank;
  i64 shape[kMaxAxes];
};

DEVICE void tell_host(u64& word, u64 value) { *static_cast<volatile u64*>(&word) = value; }
