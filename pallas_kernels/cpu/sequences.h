// Packed sequences and their pages; see pallas_kernels/sequences.py.
#pragma once

#include "pallas_kernels/cpu/buffers.h"

namespace hla {

class Boundaries {
 public:
  explicit Boundaries(const Ints& edges) : edges_(edges.typed_data()), count_(dim(edges, 0) - 1) {}

  Index count() const { return count_; }
  Index start(Index sequence) const { return edges_[sequence]; }
  Index length(Index sequence) const { return edges_[sequence + 1] - edges_[sequence]; }
  Index tokens() const { return edges_[count_]; }
  Index sequence_of(Index token) const { return std::upper_bound(edges_, edges_ + count_ + 1, token) - edges_ - 1; }
  bool fit(Index rows) const {
    return edges_[0] == 0 && std::is_sorted(edges_, edges_ + count_ + 1) && tokens() <= rows;
  }

 private:
  const int32_t* edges_;
  Index count_;
};

constexpr char kBadBoundaries[] = "boundaries must rise from 0 to at most the number of rows";
constexpr char kBadPages[] = "a sequence is longer than its page table, or names a page outside the pool";

class PagedSequences : public Boundaries {
 public:
  // `pooled` tokens share a row, as in pages.Pooling.
  PagedSequences(const Ints& edges, const Ints& past, const Ints& table, const Any& pool, Index pooled, Index page_size)
      : Boundaries(edges),
        past_(past.typed_data()),
        table_(table.typed_data()),
        table_width_(dim(table, 1)),
        pages_(dim(pool, 0)),
        page_rows_(dim(pool, 1)),
        pooled_(pooled),
        page_size_(page_size) {}

  Index position(Index sequence, Index token) const { return past_[sequence] + token - start(sequence); }

  // Counts the rows that a token may see: those whose tokens all lie at or before it.
  Index visible(Index sequence, Index token) const { return (position(sequence, token) + 1) / pooled_; }

  // Where a sequence's nth row lies in the pool.
  Index row(Index sequence, uint32_t nth) const {
    const uint32_t last = (nth + 1) * pooled_ - 1, offset = last % page_size_;
    return table_[sequence * table_width_ + last / page_size_] * page_rows_ + (pooled_ > 1 ? offset / pooled_ : offset);
  }

  // Counts rows from the nth on that are sure to lie one after another in the pool.
  Index consecutive_rows(uint32_t nth) const { return pooled_ > 1 ? 1 : page_size_ - nth % page_size_; }

  // An upper bound on the pairs of a token and a row, with at most `most` for each token.
  Index pairs(Index most) const {
    Index total = 0;
    for (Index s = 0; s < count(); ++s) total += length(s) * std::min(most, (past_[s] + length(s)) / pooled_);
    return total;
  }

  // The most rows that any token may see.
  Index most_rows() const {
    Index most = 0;
    for (Index s = 0; s < count(); ++s) most = std::max(most, length(s) ? (past_[s] + length(s)) / pooled_ : 0);
    return most;
  }

  bool pages_exist() const {
    for (Index s = 0; s < count(); ++s) {
      if (length(s) == 0) continue;
      const Index used = ceil_div((past_[s] + length(s)) / pooled_ * pooled_, page_size_);
      if (past_[s] < 0 || used > table_width_) return false;
      const int32_t* pages = table_ + s * table_width_;
      if (std::any_of(pages, pages + used, [&](Index page) { return page < 0 || page >= pages_; })) return false;
    }
    return true;
  }

 private:
  const int32_t *past_, *table_;
  Index table_width_, pages_, page_rows_;
  uint32_t pooled_, page_size_;
};

}  // namespace hla
