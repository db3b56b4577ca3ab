// Dense, per-head and grouped matrix products, and the gated MLP built from them.
#include <numeric>

#include "pallas_kernels/cpu/functions.h"
#include "pallas_kernels/cpu/parallel.h"
#include "pallas_kernels/cpu/sequences.h"
#include "pallas_kernels/matmul/product.h"

namespace hla::matmul {

thread_local Scratch first_product, second_product;

constexpr Index kRunsPerThread = 8;  // enough that threads finish together

std::vector<Weights> all_weights(const ffi::RemainingArgs& buffers, Descriptions descriptions) {
  std::vector<Weights> all;
  for (size_t nth = 0; nth < buffers.size() / 3; ++nth) all.emplace_back(buffers, descriptions, nth);
  return all;
}

// A block and where its results go.
struct Job {
  Block block;
  const Weights* weights;
  RealsOut out;
  Index out_at, out_stride;

  Index operations() const { return block.rows * weights->outputs * weights->inputs; }
  ColumnRuns runs(Index wanted) const { return {weights->outputs, wanted, column_unit(*weights, block.rows)}; }
};

Index operations(const std::vector<Job>& jobs) {
  return std::transform_reduce(jobs.begin(), jobs.end(), Index{0}, std::plus{}, std::mem_fn(&Job::operations));
}

// Calls body(job, first column, columns) on the pool, over all the jobs' outputs.
template <class Body>
void for_each_run(ffi::ThreadPool& pool, const std::vector<Job>& jobs, Body body) {
  const Index total = operations(jobs), threads = threads_for(pool, total);
  const Index run_operations = threads == 1 ? total : ceil_div(total, kRunsPerThread * threads);
  std::vector<std::tuple<const Job*, Index, Index>> items;
  for (const Job& job : jobs) {
    const ColumnRuns runs = job.runs(ceil_div(job.operations(), run_operations));
    for (Index run = 0; run < runs.count; ++run) items.emplace_back(&job, runs.first(run), runs.columns(run));
  }
  parallel_for(pool, threads, items.size(), [&](Index item) {
    const auto [job, first, columns] = items[item];
    body(*job, first, columns);
  });
}

void multiply(ffi::ThreadPool& pool, const std::vector<Job>& jobs) {
  for_each_run(pool, jobs, [&](const Job& job, Index first, Index columns) {
    const Product product(job.block, *job.weights, first, columns, first_product);
    float spare[kBlockColumns];
    for (Index r = 0; r < job.block.rows; ++r)
      job.out.copy(job.out_at + r * job.out_stride + first, columns, Reals(product.row(r, spare)));
  });
}

// x [rows, heads, inputs] times each of the weights [groups * heads, outputs, inputs], into a result for each. A dense
// product has one group, and no axis of heads.
ffi::Error grouped(ffi::ThreadPool pool, Any x, Ints edges, ffi::RemainingArgs buffers, Descriptions descriptions,
                   ffi::RemainingRets results) {
  const std::vector<Weights> all = all_weights(buffers, descriptions);
  const Boundaries groups(edges);
  HLA_REQUIRE(groups.fit(dim(x, 0)), kBadBoundaries);
  const Index heads = x.dimensions().size() > 2 ? dim(x, 1) : 1, inputs = dim(x, -1);
  std::vector<RealsOut> outs;
  for (size_t nth = 0; nth < all.size(); ++nth) {
    AnyOut result = *results.get<Any>(nth);
    outs.emplace_back(result, groups.tokens());
  }
  std::vector<Job> jobs;
  for (Index group = 0; group < groups.count(); ++group) {
    cut_rows(groups.length(group), all, [&](Index first, Index rows) {
      for (Index head = 0; head < heads; ++head) {
        const Index at = (groups.start(group) + first) * heads + head;
        const Block block{Reals(x).from(at * inputs), heads * inputs, nullptr, rows, group * heads + head};
        for (size_t nth = 0; nth < all.size(); ++nth)
          jobs.push_back({block, &all[nth], outs[nth], at * all[nth].outputs, heads * all[nth].outputs});
      }
    });
  }
  multiply(pool, jobs);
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

// Computes the hidden activations. The jobs' own weights are the gate.
void expand(ffi::ThreadPool& pool, const std::vector<Job>& jobs, const Weights& up, Activation activation) {
  for_each_run(pool, jobs, [&](const Job& job, Index first, Index columns) {
    const Product gates(job.block, *job.weights, first, columns, first_product);
    const Product ups(job.block, up, first, columns, second_product);
    float spares[2][kBlockColumns];
    for (Index r = 0; r < job.block.rows; ++r) {
      const float *a = gates.row(r, spares[0]), *b = ups.row(r, spares[1]);
      const Index at = job.out_at + r * job.out_stride + first;
      for (Index c = 0; c < columns; c += kLanes)
        job.out.store(at + c, activation(load(a + c, columns - c), load(b + c, columns - c)), columns - c);
    }
  });
}

// The weights are gate, up and down. `hidden` is scratch memory for the activations of one wave of rows at a time.
ffi::Error mlp(ffi::ThreadPool pool, Any x, Ints edges, ffi::RemainingArgs buffers, Descriptions descriptions,
               float gate_cap, float up_cap, float limit, FloatsOut result, FloatsOut hidden) {
  const std::vector<Weights> all = all_weights(buffers, descriptions);
  const Weights &gate = all[0], &up = all[1], &down = all[2];
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(x, 0)), kBadBoundaries);
  const RealsOut out(writable(result, used.tokens(), dim(x, 0)));
  float* between = writable(hidden);
  const Index wave = dim(*hidden, 0);
  for (Index start = 0; start < used.tokens(); start += wave) {
    std::vector<Job> widen, narrow;
    cut_rows(std::min(wave, used.tokens() - start), all, [&](Index first, Index rows) {
      const Block inputs{Reals(x).from((start + first) * gate.inputs), gate.inputs, nullptr, rows, 0};
      const Block middle{Reals(between + first * gate.outputs), gate.outputs, nullptr, rows, 0};
      widen.push_back({inputs, &gate, RealsOut(between), first * gate.outputs, gate.outputs});
      narrow.push_back({middle, &down, out, (start + first) * down.outputs, down.outputs});
    });
    expand(pool, widen, up, {gate_cap, up_cap, limit});
    multiply(pool, narrow);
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
void combine(ffi::ThreadPool& pool, const std::vector<Job>& expanded, const float* hidden, const Weights& down,
             const Assignments& assigned, float* out) {
  if (expanded.empty()) return;
  // Each run prepares every expert's rows again, so there are few.
  const Index threads = threads_for(pool, operations(expanded));
  const ColumnRuns runs(down.outputs, threads == 1 ? 1 : 3 * threads, column_unit(down, kBlockRows));
  parallel_for(pool, threads, runs.count, [&](Index run) {
    const Index first = runs.first(run), columns = runs.columns(run);
    float spare[kBlockColumns];
    for (const Job& job : expanded) {
      const Block& source = job.block;
      const Block middle{Reals(hidden + job.out_at), job.out_stride, nullptr, source.rows, source.matrix};
      const Product product(middle, down, first, columns, first_product);
      const float* shares = assigned.shares.data() + (source.picks - assigned.tokens.data());
      for (Index r = 0; r < source.rows; ++r) {
        const float* row = product.row(r, spare);
        float* to = out + source.picks[r] * down.outputs + first;
        for (Index c = 0; c < columns; c += kLanes)
          store(to + c, fma(splat(shares[r]), load(row + c, columns - c), load(to + c, columns - c)), columns - c);
      }
    }
  });
}

ffi::Error experts(ffi::ThreadPool pool, Any x, Ints edges, Ints ids, Floats shares, ffi::RemainingArgs buffers,
                   Descriptions descriptions, float gate_cap, float up_cap, float limit, FloatsOut result,
                   FloatsOut hidden) {
  const std::vector<Weights> all = all_weights(buffers, descriptions);
  const Weights &gate = all[0], &up = all[1], &down = all[2];
  const Boundaries used(edges);
  HLA_REQUIRE(used.fit(dim(x, 0)), kBadBoundaries);
  const Index count = gate.matrices, pairs = used.tokens() * dim(ids, 1), capacity = dim(*hidden, 0);
  const auto exists = [&](Index id) { return -1 <= id && id < count; };
  HLA_REQUIRE(std::all_of(ids.typed_data(), ids.typed_data() + pairs, exists), "an expert id is out of range");
  HLA_REQUIRE(capacity >= std::min(pairs, kBlockRows), "the working memory does not hold one block");

  const Assignments assigned(ids.typed_data(), shares.typed_data(), pairs, dim(ids, 1), count);
  float *out = writable(result, 0, dim(x, 0)), *between = writable(hidden);
  std::vector<Job> wave;
  Index filled = 0;
  const auto finish_wave = [&] {
    expand(pool, wave, up, {gate_cap, up_cap, limit});
    combine(pool, wave, between, down, assigned, out);
    wave.clear();
    filled = 0;
  };
  for (Index expert = 0; expert < count; ++expert) {
    cut_rows(assigned.edges[expert + 1] - assigned.edges[expert], all, [&](Index first, Index rows) {
      if (filled + rows > capacity) finish_wave();
      const int32_t* tokens = assigned.tokens.data() + assigned.edges[expert] + first;
      const Block inputs{Reals(x), gate.inputs, tokens, rows, expert};
      wave.push_back({inputs, &gate, RealsOut(between), filled * gate.outputs, gate.outputs});
      filled += rows;
    });
  }
  finish_wave();
  return ffi::Error::Success();
}

#define HLA_WEIGHTS .RemainingArgs().Attr<Descriptions>("weights")
#define HLA_MLP_WEIGHTS HLA_WEIGHTS.Attr<float>("gate_cap").Attr<float>("up_cap").Attr<float>("limit")
HLA_HANDLER(hla_matmul, grouped, .Arg<Any>().Arg<Ints>() HLA_WEIGHTS.RemainingRets());
HLA_HANDLER(hla_mlp, mlp, .Arg<Any>().Arg<Ints>() HLA_MLP_WEIGHTS.Ret<Floats>().Ret<Floats>());
HLA_HANDLER(hla_experts, experts,
            .Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Floats>() HLA_MLP_WEIGHTS.Ret<Floats>().Ret<Floats>());

}  // namespace hla::matmul
