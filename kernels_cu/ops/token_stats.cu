// The statistics of a position under the softmax, with the log-probabilities of any number of its tokens.
//
// Forward's traversal saves each position's Totals, and gather_tokens reads the tokens' logits. Backward's writes the
// gradient as if there were no token. Before it weigh_tokens keeps their logits, which may then be overwritten, and
// after it scatter_tokens stores their gradients. Tokens that repeat all store the same value.
//
// Needs what softmax.cuh needs, without kLabelled.
#include "math/softmax.cuh"

// What the traversal needs of a position's upstream gradients.
struct TokenPulls {
  Acc logsumexp, entropy;
  i64 is_kept;
};

struct TokenStatsArgs : SoftmaxOperands {
  i64 tokens;  // of a position
  // The results, or in backward their upstream gradients. Those that are not wanted, or not given, are null.
  Acc *log_prob, *entropy, *logsumexp;
  i64 log_prob_stride, entropy_stride, logsumexp_stride;
  b8* is_top1;
  TokenPulls* pulls;  // backward only: of each position
  Acc* token_logits;  // backward only
  i64 has_totals;     // in backward; otherwise its traversal writes them
};

struct TokenStats : softmax::Base {
  using Args = TokenStatsArgs;

  // A position is kept if any of its tokens is a class.
  struct Position : softmax::Position {
    DEVICE Position() {}
    DEVICE Position(const Args& a, Given given, bool exists, int group) {
      given.upstream = 1, given.label = a.pulls && a.pulls[given.index].is_kept ? 0 : kIgnored;
      for (i64 k = 0; !a.pulls && k < a.tokens && given.label < 0; ++k) {
        const int token = a.labels[given.index * a.tokens + k];
        given.label = token == kIgnored ? given.label : token;
      }
      softmax::Position::operator=({a, given, exists, group});
    }
  };

  static DEVICE bool has_totals(const Args& a) { return a.has_totals; }

  struct Stats : softmax::Stats {
    static DEVICE Stats empty() { return {softmax::Stats::empty()}; }

    DEVICE Totals finish(const Args& a, const Position& at, bool is_writer, ThreadSums&) const {
      const Totals found = totals(a, at);
      if (is_writer) a.totals[at.index] = found;
      if (!is_writer || a.pulls) return found;
      const Acc log_sum = log_one_plus(found.rest), otherwise = at.label == kBad ? not_a_number<Acc>() : 0;
      if (a.entropy) a.entropy[at.index] = at.kept() ? log_sum + found.mean_gap : otherwise;
      if (a.logsumexp) a.logsumexp[at.index] = at.kept() ? softmax::tempered(a, found.max) + log_sum : otherwise;
      return found;
    }
  };

  struct Gradient : softmax::Gradient {
    static DEVICE softmax::Derivatives derivatives(const Args& a, const Position& at) {
      const TokenPulls pulls = a.pulls ? a.pulls[at.index] : TokenPulls{};  // there are none without tokens
      return {0, 0, pulls.logsumexp, 0, pulls.entropy};
    }

    DEVICE Gradient() {}
    DEVICE Gradient(const Args& a, const Position& at, const Totals& totals, bool, ThreadSums&)
        : softmax::Gradient(a, at, totals, derivatives(a, at)) {}
  };
};

// One token of one position.
struct Token {
  Offsets offsets;
  i64 position, index;
  int label;

  DEVICE Acc logit(const TokenStatsArgs& a) const {
    return widen(input_of<0>(a)[offsets.of[0] + label * a.column_stride[0]]);
  }
  DEVICE SoftmaxTotals totals(const TokenStatsArgs& a, Acc logit) const {
    SoftmaxTotals totals = a.totals[position];
    totals.picked = kCapped ? a.cap(logit).value : logit;
    return totals;
  }
};

// The upstream gradients of a position's tokens that are one class, and of the others.
struct TokenUpstreams {
  Acc own = 0, foreign = 0;
  bool has_class = false, has_any = false;

  DEVICE TokenUpstreams(const TokenStatsArgs& a, const Token& token) {
    for (i64 other = token.position * a.tokens; other < (token.position + 1) * a.tokens; ++other) {
      const int label = a.labels[other];
      const Acc upstream = label >= 0 && a.log_prob ? a.log_prob[other * a.log_prob_stride] : 0;
      own += label == token.label ? upstream : 0, foreign += label == token.label ? 0 : upstream;
      has_class |= label >= 0, has_any |= upstream != 0;
    }
  }
};

DEVICE Acc by_logsumexp(const TokenStatsArgs& a, const Token& token) {
  return a.logsumexp ? a.logsumexp[token.position * a.logsumexp_stride] : 0;
}

template <class Visit> DEVICE void each_token(const TokenStatsArgs& a, Visit visit) {
  const i64 count = a.positions.count * a.tokens;
  for (i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x; number < count; number += i64(gridDim.x) * blockDim.x) {
    const Offsets offsets = locate(a.positions, number / a.tokens);
    const i64 index = offsets.of[kResult] * a.tokens + number % a.tokens;
    visit(Token{offsets, offsets.of[kResult], index, a.labels[index]});
  }
}

extern "C" __global__ void __launch_bounds__(256) gather_tokens(const __grid_constant__ TokenStatsArgs a) {
  each_token(a, [&](const Token& token) {
    const Acc otherwise = token.label == kBad ? not_a_number<Acc>() : 0;
    a.log_prob[token.index] =
        token.label >= 0 ? -softmax::label_probability(a, token.totals(a, token.logit(a))).surprise : otherwise;
    const SoftmaxTotals& totals = a.totals[token.position];
    if (a.is_top1) a.is_top1[token.index] = b8(token.label == totals.argmax && totals.rest == totals.rest);
  });
}

extern "C" __global__ void __launch_bounds__(256) weigh_tokens(const __grid_constant__ TokenStatsArgs a) {
  each_token(a, [&](const Token& token) {
    if (token.label >= 0) a.token_logits[token.index] = token.logit(a);
    if (token.index != token.position * a.tokens) return;
    const TokenUpstreams by(a, token);
    const Acc by_entropy = a.entropy ? a.entropy[token.position * a.entropy_stride] : 0;
    const bool is_used = by.has_any || by_entropy != 0 || by_logsumexp(a, token) != 0;  // or it may be NaN
    a.pulls[token.position] = {by_logsumexp(a, token) - (by.own + by.foreign), by_entropy, by.has_class && is_used};
  });
}

extern "C" __global__ void __launch_bounds__(256) scatter_tokens(const __grid_constant__ TokenStatsArgs a) {
  constexpr int kOperand = Variable<0>::kGradientOperand;
  each_token(a, [&](const Token& token) {
    const TokenPulls pulls = a.pulls[token.position];
    if (token.label < 0 || !pulls.is_kept) return;
    const TokenUpstreams by(a, token);
    const Acc logit = a.token_logits[token.index];
    softmax::Position at;
    at.label = token.label, at.scale = 1, at.masses = {};
    const softmax::Gradient gradient(a, at, token.totals(a, logit),
                                     {by.own, 0, by_logsumexp(a, token) - by.foreign, 0, pulls.entropy});
    put(gradient_of<0>(a) + token.offsets.of[kOperand] + token.label * a.column_stride[kOperand],
        gradient.at_label * (kCapped ? a.cap(logit).slope : 1));
  });
}
