// Dense, per-head and grouped matrix products, and the gated MLP built from them.
#include <numeric>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"
#include "pallas_kernels/matmul/product.h"

namespace hla::matmul {

thread_local Scratch first_product, second_product;

// A block and where its results go.
struct Job {
  Block block;
  float* out;
  Index out_stride;
};

Index threads_for_jobs(const ffi::ThreadPool& pool, const std::vector<Job>& jobs, const Weights& weights) {
  Index rows = 0;
  for (const Job& job : jobs) rows += job.block.rows;
  return threads_for(pool, rows * weights.outputs * weights.inputs);
}

// Calls body(job, first column, columns) on the pool, over all the jobs' outputs.
template <class Body>
void for_each_run(ffi::ThreadPool& pool, const std::vector<Job>& jobs, const Weights& weights, Body body) {
  const Index threads = threads_for_jobs(pool, jobs, weights);
  const ColumnRuns runs(weights.outputs, jobs.size(), threads);
  parallel_for(pool, threads, jobs.size() * runs.count, [&](Index item) {
    body(jobs[item / runs.count], runs.first(item % runs.count), runs.columns(item % runs.count));
  });
}

void multiply(ffi::ThreadPool& pool, const std::vector<Job>& jobs, const Weights& weights) {
  for_each_run(pool, jobs, weights, [&](const Job& job, Index first, Index columns) {
    const Product product(job.block, weights, first, columns, first_product);
    for (Index r = 0; r < job.block.rows; ++r) product.copy_row(r, job.out + r * job.out_stride + first);
  });
}

// x [rows, heads, inputs] and weights [groups * heads, outputs, inputs]. A dense product has one
// group and one head.
ffi::Error grouped(ffi::ThreadPool pool, Floats x, Any values, Any scales, Ints edges, Formats formats,
                   FloatsOut result) {
  const Weights weights(values, scales, formats, 0);
  const Boundaries groups(edges);
  HLA_REQUIRE(groups.fit(dim(x, 0)), kBadBoundaries);
  const Index heads = dim(x, 1), inputs = weights.inputs, outputs = weights.outputs;
  float* out = writable(result, groups.tokens(), dim(x, 0));
  std::vector<Job> jobs;
  for (Index group = 0; group < groups.count(); ++group) {
    cut_rows(groups.length(group), [&](Index first, Index rows) {
      for (Index head = 0; head < heads; ++head) {
        const Index at = (groups.start(group) + first) * heads + head;
        const Block block{x.typed_data() + at * inputs, heads * inputs, nullptr, rows, group * heads + head};
        jobs.push_back({block, out + at * outputs, heads * outputs});
      }
    });
  }
  multiply(pool, jobs, weights);
  return ffi::Error::Success();
}

// cap(gate) * sigmoid(gate) * cap(up). A cap or a limit of zero stands for none, which gives SwiGLU.
struct Activation {
  float gate_cap, up_cap, limit;

  static HLA_INLINE Vec capped(Vec x, float cap) { return cap == 0 ? x : cap * tanh(x * (1 / cap)); }
  HLA_INLINE Vec operator()(Vec gate, Vec up) const {
    if (limit != 0) gate = at_most(gate, splat(limit)), up = at_least(at_most(up, splat(limit)), splat(-limit));
    return capped(gate, gate_cap) * sigmoid(gate) * capped(up, up_cap);
  }
};

void expand(ffi::ThreadPool& pool, const std::vector<Job>& jobs, const Weights& gate, const Weights& up,
            Activation activation) {
  for_each_run(pool, jobs, gate, [&](const Job& job, Index first, Index columns) {
    const Product gates(job.block, gate, first, columns, first_product);
    const Product ups(job.block, up, first, columns, second_product);
    float a[kBlockColumns], b[kBlockColumns];
    for (Index r = 0; r < job.block.rows; ++r) {
      gates.copy_row(r, a);
      ups.copy_row(r, b);
      float* to = job.out + r * job.out_stride + first;
      for (Index c = 0; c < columns; c += kLanes)
        store(to + c, activation(load(a + c, columns - c), load(b + c, columns - c)), columns - c);
    }
  });
}

// `hidden` is scratch memory for the hidden activations of one wave of rows at a time.
ffi::Error mlp(ffi::ThreadPool pool, Floats x, Any gate_values, Any gate_scales, Any up_values, Any up_scales,
               Any down_values, Any down_scales, Ints edges, Formats formats, float gate_cap, float up_cap, float limit,
               FloatsOut result, FloatsOut hidden) {
  const Weights gate(gate_values, gate_scales, formats, 0), up(up_values, up_scales, formats, 1);
  const Weights down(down_values, down_scales, formats, 2);
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(x, 0)), kBadBoundaries);
  float *out = writable(result, used.tokens(), dim(x, 0)), *between = writable(hidden);
  const Index wave = dim(*hidden, 0);
  for (Index start = 0; start < used.tokens(); start += wave) {
    std::vector<Job> widen, narrow;
    cut_rows(std::min(wave, used.tokens() - start), [&](Index first, Index rows) {
      const float* from = x.typed_data() + (start + first) * gate.inputs;
      float* middle = between + first * gate.outputs;
      widen.push_back({{from, gate.inputs, nullptr, rows, 0}, middle, gate.outputs});
      narrow.push_back({{middle, gate.outputs, nullptr, rows, 0}, out + (start + first) * down.outputs, down.outputs});
    });
    expand(pool, widen, gate, up, {gate_cap, up_cap, limit});
    multiply(pool, narrow, down);
  }
  return ffi::Error::Success();
}

// Pairs of a token and one of its experts, sorted by expert. Expert -1 is none.
struct Assignments {
  std::vector<Index> edges;
  std::vector<int32_t> tokens;
  std::vector<float> shares;

  Assignments(const int32_t* ids, const float* weights, Index pairs, Index per_token, Index experts)
      : edges(experts + 1), tokens(pairs), shares(pairs) {
    for (Index p = 0; p < pairs; ++p) edges[ids[p] + 1] += ids[p] >= 0;
    std::partial_sum(edges.begin(), edges.end(), edges.begin());
    std::vector<Index> next = edges;
    for (Index p = 0; p < pairs; ++p) {
      if (ids[p] < 0) continue;
      const Index place = next[ids[p]]++;
      tokens[place] = p / per_token;
      shares[place] = weights[p];
    }
  }
};

// Adds the experts' weighted outputs to their tokens. A thread owns a run of columns and takes the
// experts in order, so the sum needs no lock and has a fixed order.
void combine(ffi::ThreadPool& pool, const std::vector<Job>& expanded, const Weights& down, const Assignments& assigned,
             float* out) {
  const Index threads = threads_for_jobs(pool, expanded, down);
  const ColumnRuns runs(down.outputs, 1, threads);
  parallel_for(pool, threads, runs.count, [&](Index run) {
    const Index first = runs.first(run), columns = runs.columns(run);
    float row[kBlockColumns];
    for (const auto& [source, hidden, stride] : expanded) {
      const Product product({hidden, stride, nullptr, source.rows, source.matrix}, down, first, columns, first_product);
      const float* shares = assigned.shares.data() + (source.picks - assigned.tokens.data());
      for (Index r = 0; r < source.rows; ++r) {
        product.copy_row(r, row);
        float* to = out + source.picks[r] * down.outputs + first;
        for (Index c = 0; c < columns; c += kLanes)
          store(to + c, fma(splat(shares[r]), load(row + c, columns - c), load(to + c, columns - c)), columns - c);
      }
    }
  });
}

ffi::Error experts(ffi::ThreadPool pool, Floats x, Any gate_values, Any gate_scales, Any up_values, Any up_scales,
                   Any down_values, Any down_scales, Ints edges, Ints ids, Floats shares, Formats formats, float gate_cap,
                   float up_cap, float limit, FloatsOut result, FloatsOut hidden) {
  const Weights gate(gate_values, gate_scales, formats, 0), up(up_values, up_scales, formats, 1);
  const Weights down(down_values, down_scales, formats, 2);
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(x, 0)), kBadBoundaries);
  const Index count = dim(gate_values, 0), pairs = used.tokens() * dim(ids, 1), capacity = dim(*hidden, 0);
  const auto exists = [&](Index id) { return -1 <= id && id < count; };
  HLA_REQUIRE(std::all_of(ids.typed_data(), ids.typed_data() + pairs, exists), "an expert id is out of range");
  HLA_REQUIRE(capacity >= std::min(pairs, kBlockRows), "the working memory does not hold one block");

  const Assignments assigned(ids.typed_data(), shares.typed_data(), pairs, dim(ids, 1), count);
  float *out = writable(result, 0, dim(x, 0)), *between = writable(hidden);
  std::vector<Job> wave;
  Index filled = 0;
  const auto finish_wave = [&] {
    expand(pool, wave, gate, up, {gate_cap, up_cap, limit});
    combine(pool, wave, down, assigned, out);
    wave.clear();
    filled = 0;
  };
  for (Index expert = 0; expert < count; ++expert) {
    cut_rows(assigned.edges[expert + 1] - assigned.edges[expert], [&](Index first, Index rows) {
      if (filled + rows > capacity) finish_wave();
      const int32_t* tokens = assigned.tokens.data() + assigned.edges[expert] + first;
      wave.push_back(
          {{x.typed_data(), gate.inputs, tokens, rows, expert}, between + filled * gate.outputs, gate.outputs});
      filled += rows;
    });
  }
  finish_wave();
  return ffi::Error::Success();
}

#define HLA_MATRIX .Arg<Any>().Arg<Any>()
#define HLA_MLP_INPUTS .Arg<Floats>() HLA_MATRIX HLA_MATRIX HLA_MATRIX.Arg<Ints>()
#define HLA_FORMATS .Attr<Formats>("formats")
#define HLA_MLP_RESULTS \
  HLA_FORMATS.Attr<float>("gate_cap").Attr<float>("up_cap").Attr<float>("limit").Ret<Floats>().Ret<Floats>()
HLA_HANDLER(hla_matmul, grouped, .Arg<Floats>() HLA_MATRIX.Arg<Ints>() HLA_FORMATS.Ret<Floats>());
HLA_HANDLER(hla_mlp, mlp, HLA_MLP_INPUTS HLA_MLP_RESULTS);
HLA_HANDLER(hla_experts, experts, HLA_MLP_INPUTS.Arg<Ints>().Arg<Floats>() HLA_MLP_RESULTS);

}  // namespace hla::matmul
