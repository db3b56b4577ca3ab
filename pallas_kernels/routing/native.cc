// The router of a mixture of experts; see reference.py.
#include <numeric>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"

namespace hla::routing {

// Writes the indices of the `wanted` highest values, in ascending order. Of equal values, the first comes first.
inline void choose_best(const float* values, Index count, Index wanted, int32_t* best) {
  // An insertion sort, since few values enter a short list. It also stays within bounds if some are NaN.
  for (Index i = 0; i < count; ++i) {
    Index place = std::min(i, wanted);
    for (; place > 0 && values[i] > values[best[place - 1]]; --place)
      if (place < wanted) best[place] = best[place - 1];
    if (place < wanted) best[place] = i;
  }
  std::sort(best, best + wanted);
}

// Copies the ranking to `kept`, with -infinity outside the `active` groups whose two best are highest.
inline void keep_best_groups(const float* ranking, Index count, Index groups, Index active, float* kept) {
  const Index size = count / groups;
  std::vector<float> merits(groups);
  std::vector<int32_t> best(std::max<Index>(2, active));
  for (Index group = 0; group < groups; ++group) {
    const float* own = ranking + group * size;
    choose_best(own, size, std::min<Index>(2, size), best.data());
    merits[group] = own[best[0]] + (size > 1 ? own[best[1]] : 0);
  }
  choose_best(merits.data(), groups, active, best.data());
  std::fill_n(kept, count, -INFINITY);
  for (Index i = 0; i < active; ++i) std::copy_n(ranking + best[i] * size, size, kept + best[i] * size);
}

inline void score(const float* logits, Index count, bool softmax, float* scores) {
  const float peak = softmax ? *std::max_element(logits, logits + count) : 0;
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = load(logits + i, count - i);
    store(scores + i, softmax ? exp(x - peak) : sigmoid(x), count - i);
  }
  if (!softmax) return;
  const float total = std::accumulate(scores, scores + count, 0.f);
  for (Index i = 0; i < count; ++i) scores[i] /= total;
}

// The bias, and the given ranking and experts, are empty where there are none.
ffi::Error route(ffi::ThreadPool pool, Floats logits, Any bias, Any given_ranking, Ints given_experts, int64_t active,
                 int64_t softmax, int64_t renormalise, float scale, int64_t groups, int64_t active_groups,
                 FloatsOut rankings, IntsOut all_experts, FloatsOut all_weights) {
  const Index count = dim(logits, 1);
  parallel_rows(pool, dim(logits, 0), 16 * count, [&](Index token) {
    static thread_local Scratch memory;
    float *scores = memory.floats(2 * count), *kept = scores + count;
    const float* own = logits.typed_data() + token * count;
    float *ranking = rankings->typed_data() + token * count, *weights = all_weights->typed_data() + token * active;
    int32_t* experts = all_experts->typed_data() + token * active;

    score(own, count, softmax, scores);
    for (Index i = 0; i < count; i += kLanes) {
      Vec rank = load((softmax ? own : scores) + i, count - i);
      if (bias.element_count()) rank += Reals(bias).load(i, count - i);
      if (given_ranking.element_count()) rank = Reals(given_ranking).load(token * count + i, count - i);
      store(ranking + i, rank, count - i);
    }
    if (given_experts.element_count()) {
      std::copy_n(given_experts.typed_data() + token * active, active, experts);
    } else {
      if (active_groups < groups) keep_best_groups(ranking, count, groups, active_groups, kept);
      choose_best(active_groups < groups ? kept : ranking, count, active, experts);
    }
    float total = 0;
    for (Index i = 0; i < active; ++i) {
      const Index expert = experts[i] < 0 ? experts[i] + count : experts[i];  // as JAX indexes
      total += weights[i] = 0 <= expert && expert < count ? scores[expert] : NAN;
    }
    for (Index i = 0; i < active; ++i) weights[i] = (renormalise ? weights[i] / (total + 1e-20f) : weights[i]) * scale;
  });
  return ffi::Error::Success();
}

HLA_HANDLER(hla_route, route,
            .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>()
                .Attr<int64_t>("active").Attr<int64_t>("softmax").Attr<int64_t>("renormalise").Attr<float>("scale")
                .Attr<int64_t>("groups").Attr<int64_t>("active_groups").Ret<Floats>().Ret<Ints>().Ret<Floats>());

}  // namespace hla::routing
